"""PyPTO's interpreter as a device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from pypto_lib.calculator import load_calculator
from pypto_lib.errors import ToolchainError
from pypto_serving.core.errors import StartupError
from pypto_serving.core.executor import MemoryUsage, StepLimits
from pypto_serving.kernels.shape import KernelShape
from pypto_serving.worker.host_device import HostDevice, free_host_bytes
from pypto_serving.worker.npu.device import require_pypto
from pypto_serving.worker.npu.ledger import TensorLedger
from pypto_serving.worker.npu.used_pages import run_on_few_samples, run_on_used_pages

if TYPE_CHECKING:
    from pypto_lib.program import Arguments, Program
    from pypto_serving.kernels.head import HeadProgram

_LARGE_WEIGHT = 1 << 27  # elements


class SimulatorDevice(HostDevice):
    """It holds what a card would: its tensors, and not the interpreter's far larger working memory.

    With `check_passes`, every launch is also lowered and compared after those passes.
    """

    name = "a2a3sim"
    default_max_step_ms = 0.0
    default_limits = StepLimits(block_size=128, max_num_batched_tokens=256, max_num_seqs=8)
    simulated = True

    def __init__(self, total_bytes: int, check_passes: Sequence[str] = ()) -> None:
        super().__init__(total_bytes)
        self._check_passes = check_passes
        self._ledger = TensorLedger()

    def max_layers_per_launch(self, shape: KernelShape) -> int | None:
        """The interpreter's memory grows with the square of this."""
        return 1 if 2 * shape.mlp * shape.hidden > _LARGE_WEIGHT else 2

    def check_toolchain(self) -> None:
        require_pypto("Install pypto-serving[sim], or use --backend cpu.")
        try:
            load_calculator()
        except ToolchainError as error:
            raise StartupError(str(error)) from error

    def compile(self, program: Program) -> None:
        _lower_once(program)

    def launch(self, program: Program, arguments: Arguments) -> None:
        from pypto_lib.interpreter import interpret
        from pypto_serving.kernels.head import HeadProgram
        from pypto_serving.kernels.layers import LayersProgram

        program.bind(arguments)  # what a card would be handed, before it is cut down
        run_any = functools.partial(interpret, check_passes=self._check_passes)
        run = functools.partial(run_any, program)
        with self._ledger.looking_away():
            if isinstance(program, LayersProgram):
                run_on_used_pages(run, arguments, program.shape.page_size)
            elif isinstance(program, HeadProgram):
                run_on_few_samples(functools.partial(run_any, _affordable(program)), arguments)
            else:
                run(arguments)

    def capture(self, works: Sequence[Callable[[], None]]) -> list[Callable[[], None]]:
        raise RuntimeError("the interpreter has no graphs")

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return self._ledger.add(super().allocate(shape, dtype))

    def allocate_output(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        # On a card this is whatever was there before, so make any use of an unwritten element show.
        return self._ledger.add(torch.full(shape, torch.nan if dtype.is_floating_point else -1, dtype=dtype))

    def upload(self, host: torch.Tensor) -> torch.Tensor:
        return self._ledger.add(host)

    def read_memory(self) -> MemoryUsage:
        return MemoryUsage(self._total_bytes, free_host_bytes(), self._ledger.held, self._ledger.held)

    def measure(self, work: Callable[[], None]) -> MemoryUsage:
        with self._ledger.watching():
            work()
        return replace(self.read_memory(), peak=self._ledger.peak)


def _affordable(head: HeadProgram) -> HeadProgram:
    """The interpreter copies the whole weight twice for each panel, which for Qwen3-14B would be 70 GiB."""
    size = head.shape.vocab * head.shape.hidden
    return type(head)(head.shape, replace(head.tiles, panel_bytes=2 * size)) if size > _LARGE_WEIGHT else head


@functools.cache
def _lower_once(program: Program) -> None:
    from pypto_lib.lowering import lower

    lower(program)
