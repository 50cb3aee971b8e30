"""Compile a program through every graph pass, which is where tiles that overflow a buffer are found."""

import os
from unittest import mock

from pypto_lib.dsl import pypto
from pypto_lib.program import Program
from pypto_lib.scratch import run_directory
from pypto_lib.tracing import compiler_lock, trace


def lower(program: Program) -> None:
    """Raise ProgramError, with the failing pass's reason, unless the program lowers. No code is generated."""
    with compiler_lock, run_directory():
        trace(
            program,
            program.placeholders(),
            lambda: pypto.set_host_options(compile_stage=pypto.CompStage.EXECUTE_GRAPH),
        )


def generate_code(program: Program) -> dict[str, str]:
    """Lower the program and give the C++ of its tasks by file name. Compiling that would take CANN."""
    with compiler_lock, run_directory() as directory, mock.patch.dict(os.environ):
        # PyPTO writes the code only if it finds a folder for pto-isa's headers, which it does not read.
        (directory / "include" / "pto").mkdir(parents=True)
        os.environ.setdefault("ASCEND_HOME_PATH", str(directory))
        stage = pypto.CompStage.CODEGEN_INSTRUCTION
        trace(program, program.placeholders(), lambda: pypto.set_host_options(compile_stage=stage))
        return {path.name: path.read_text() for path in directory.glob("*/kernel_aicore/*_ai[cv].cpp")}
