"""A step's modelled time. It is not a device timing: nothing here touches a card.

Each kernel takes the longest of PyPTO's cost model, its bytes at the card's bandwidth and its FLOPs at the card's peak.
The programs and tiles are those that serving picks. Layers are alike, so one is simulated.
"""

import functools
import json
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pypto_lib.errors import ProgramError
from pypto_lib.timeline import Timeline, perfetto_trace
from pypto_serving.kernels.shape import KernelShape
from pypto_serving.model.shape import ModelShape
from pypto_serving.worker.npu.kernel_decoder import kernel_shape
from pypto_serving.worker.npu.step_work import Span, Work, step_work


@dataclass(frozen=True)
class KernelTime:
    kernel: str  # embedding, layer or head
    work: Work
    timeline: Timeline  # of one run, in the cost model

    @property
    def seconds(self) -> float:
        """Of all its runs in the step."""
        return self.work.repeats * max(self.timeline.seconds, self.work.floor_seconds)


@dataclass(frozen=True)
class StepTime:
    kernels: list[KernelTime]

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def floor_seconds(self) -> float:
        return sum(kernel.work.repeats * kernel.work.floor_seconds for kernel in self.kernels)


def model_step(
    shape: ModelShape, spans: Sequence[Span], *, block_size: int = 128, trace: Path | None = None
) -> StepTime:
    """Model a step of one request for each (cached, new) span. `trace` gets the cores' timelines, for Perfetto.

    Raises ValueError for sizes that the kernels refuse, and ProgramError if PyPTO is missing or fails.
    """
    step = StepTime([model_kernel(shape, spans, kernel, block_size=block_size) for kernel in step_work(shape, spans)])
    if trace:
        trace.write_text(json.dumps(perfetto_trace([kernel.timeline for kernel in step.kernels])))
    return step


def model_kernel(shape: ModelShape, spans: Sequence[Span], kernel: str, *, block_size: int = 128) -> KernelTime:
    work, limit = step_work(shape, spans)[kernel], shape.rope.max_positions
    if (longest := max(cached + new for cached, new in spans)) > limit:
        raise ValueError(f"a context of {longest} tokens is past the model's limit of {limit}")
    sizes = kernel_shape(shape, block_size, limit)
    sizes.check_step(sum(new for _, new in spans), len(spans))
    return KernelTime(kernel, work, _simulate(sizes, tuple(spans), kernel))


@functools.lru_cache(maxsize=32)
def _simulate(shape: KernelShape, spans: tuple[Span, ...], kernel: str) -> Timeline:
    """In a process of its own: the cost model prints, keeps gigabytes, and does not survive a failure."""
    with tempfile.TemporaryDirectory() as directory:
        result = Path(directory, "timeline")
        command = [sys.executable, "-P", "-m", "pypto_serving.worker.npu.simulate_launch", str(result)]
        child = subprocess.run(command, input=pickle.dumps((shape, spans, kernel)), capture_output=True, cwd=directory)
        if not result.exists():
            reason = "\n".join(child.stderr.decode(errors="replace").splitlines()[-5:])
            raise ProgramError(f"The simulation of the {kernel} ended with status {child.returncode}:\n{reason}")
        timeline: Timeline = pickle.loads(result.read_bytes())
        return timeline
