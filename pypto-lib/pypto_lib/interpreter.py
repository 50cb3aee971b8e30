"""Run a program on host tensors with PyPTO's graph interpreter.

The interpreter exists to verify graphs, so it has no outputs: it compares tensors with "goldens" and dumps both. Each
written tensor is passed as its own golden, the verdict is ignored, and the result is read from the dump.
"""

import csv
import ctypes
from collections.abc import Sequence
from pathlib import Path

import torch

from pypto_lib.calculator import load_calculator
from pypto_lib.dsl import pypto
from pypto_lib.errors import PassMismatchError, ProgramError
from pypto_lib.program import Arguments, Program
from pypto_lib.scratch import run_directory
from pypto_lib.tracing import compiler_lock, trace

# The pass that tiles the graph, the last after which PyPTO compares whole tensors and not one corner, and the last.
CHECKED_PASSES = ("ExpandFunction", "InferDynShape", "CodegenPreproc")

_PASS_TOLERANCE = [1e-2, 1e-2]  # relative and absolute: tiling reorders sums, which can move a bf16 by one step
_ANYTHING_GOES = [1e9, 1e9]
_FLOAT_DTYPES = {"DT_BF16": torch.bfloat16, "DT_FP32": torch.float32}


def interpret(program: Program, arguments: Arguments, *, check_passes: Sequence[str] = ()) -> None:
    """Run the program, updating the tensors it writes as a device would.

    With `check_passes`, also lower it, interpret it again after each of those passes, and raise PassMismatchError
    unless they agree with the graph as written.
    """
    tensors = program.bind(arguments)
    goldens = [arguments[name] if parameter.written else None for name, parameter in program.parameters.items()]
    load_calculator()
    with compiler_lock, run_directory() as directory:

        def configure() -> None:
            stage = pypto.CompStage.EXECUTE_GRAPH if check_passes else pypto.CompStage.TENSOR_GRAPH
            pypto.set_host_options(compile_stage=stage)
            pypto.set_verify_options(
                enable_pass_verify=True,
                pass_verify_save_tensor_dir=str(directory),
                pass_verify_pass_filter=list(check_passes),
                pass_verify_error_tol=_PASS_TOLERANCE if check_passes else _ANYTHING_GOES,
            )
            pypto.set_verify_golden_data(in_out_tensors=tensors, goldens=goldens)

        trace(program, tensors, configure)
        (report,) = directory.glob("verify_*")
        for index, tensor in enumerate(goldens):
            if tensor is not None:
                _read_dump(report, index, tensor)
        if check_passes:
            _check_verdicts(program, report, check_passes)


def _read_dump(report: Path, index: int, tensor: torch.Tensor) -> None:
    dumps = list(report.glob(f"tensor_graph/tensor_graph~{index}~[0-9]*.data"))
    if [dump.stat().st_size for dump in dumps] != [tensor.nbytes]:
        raise ProgramError(f"PyPTO's interpreter did not write all of argument {index}; is {report.parent} full?")
    tensor.copy_(torch.from_file(str(dumps[0]), size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape))


def _check_verdicts(program: Program, report: Path, passes: Sequence[str]) -> None:
    """PyPTO only logs a mismatch, or an exception, after a pass."""
    ctypes.CDLL(None).fflush(None)  # its reports are still open
    with (report / "verify_result_brief.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["passName"] != "tensor_graph"]
    problems = {
        f"{row['verifyType']} differs after {row['passName']}"
        for row in rows
        if row["verifyResult"] != "PASS" or _gained_nan(report, row)
    }
    problems |= {
        f"nothing was compared after {name}"
        for name in passes
        if not any(row["passName"].endswith(f"_{name}") for row in rows)
    }
    log = (report / "verify_exception.log").read_text(errors="replace").splitlines()
    problems |= {line[:300] for line in log if line.startswith(("[VERIFY]", "Errcode"))}
    if problems:
        raise PassMismatchError("\n".join([f"Lowering changed {program.name}:", *sorted(problems)]))


def _gained_nan(report: Path, row: dict[str, str]) -> bool:
    """To PyPTO, a NaN is equal to anything."""
    dtype = _FLOAT_DTYPES.get(row["outputDtype"])
    dumps = [report / row["passName"] / row[column] for column in ("outputTensor", "goldenTensor")]
    if dtype is None or not all(dump.exists() for dump in dumps):  # an empty tensor is not dumped
        return False
    lowered, written = (torch.frombuffer(bytearray(dump.read_bytes()), dtype=dtype).isnan() for dump in dumps)
    return lowered.shape == written.shape and bool((lowered & ~written).any())
