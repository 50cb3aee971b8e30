"""The contract between the engine and whatever runs the model."""

from dataclasses import dataclass
from typing import Protocol

from pypto_serving.core.plan import StepPlan


@dataclass(frozen=True)
class StepLimits:
    block_size: int
    max_num_batched_tokens: int
    max_num_seqs: int


@dataclass(frozen=True)
class ModelFacts:
    vocab_size: int
    max_positions: int
    weight_bytes: int
    page_bytes: int
    max_pages: int  # the most that the executor can address


@dataclass(frozen=True)
class MemoryUsage:
    """A device's memory, in bytes. `held` and `peak` count this process alone."""

    total: int
    free: int
    held: int = 0
    peak: int = 0


class Step(Protocol):
    """A launched forward pass."""

    def sample(self) -> None:
        """Queue the sampling. Called once, when the tokens of every earlier step are in the requests."""

    def done(self) -> bool:
        """Whether `result` would return without waiting."""

    def result(self) -> list[int]:
        """One token for each of the plan's sampled requests."""


class Executor(Protocol):
    """Runs steps in the order they were launched, so a page may be given away while a step still uses it."""

    @property
    def description(self) -> str: ...

    @property
    def limits(self) -> StepLimits: ...

    @property
    def facts(self) -> ModelFacts: ...

    def read_memory(self) -> MemoryUsage: ...

    def load_weights(self) -> None: ...

    def compile(self) -> None: ...

    def profile(self, widest: StepPlan, deepest: StepPlan) -> MemoryUsage:
        """Run the step with the most requests and the one with the longest context. Both use only page 0."""

    def allocate_pages(self, count: int) -> None:
        """Make the KV cache, or raise MemoryError and hold nothing more than before."""

    def launch(self, plan: StepPlan) -> Step: ...

    def close(self) -> None:
        """Give back everything allocated. Safe at any point of start-up."""
