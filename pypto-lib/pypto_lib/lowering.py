"""Compile a program through every graph pass, which is where tiles that overflow a buffer are found."""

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
