"""The rows of the comparison, with their targets and their limits."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from rig.floors import Floors
from rig.trials import LONG_PROMPT, OUTPUT, PROMPT, STREAMS, Trials

SPARE_MIB = 900  # what may be resident beyond the weights and the KV in use


@dataclass(frozen=True)
class Measure:
    title: str
    unit: str
    trial: Callable[[Trials], Awaitable[float]] | None = None  # the others are read off a launch
    limit: Callable[[Floors], float] | None = None

    @property
    def more_is_better(self) -> bool:
        return self.unit == "tok/s"


# In the order they run in.
MEASURES = {
    "start": Measure("warm start to first token", "s"),
    "decode": Measure(
        "one stream, decode", "tok/s", Trials.decode_rate, lambda floors: 1 / floors.decode_seconds(PROMPT + OUTPUT / 2)
    ),
    "first": Measure(
        f"first token at {PROMPT}", "s", Trials.first_token_seconds, lambda floors: floors.prefill_seconds(PROMPT)
    ),
    "streams": Measure(
        f"{STREAMS} streams",
        "tok/s",
        Trials.wave_rate,
        lambda floors: STREAMS * OUTPUT / floors.wave_seconds(STREAMS, PROMPT, OUTPUT),
    ),
    "memory": Measure(f"peak resident memory with {STREAMS} streams", "MiB"),
    "long": Measure(
        f"first token at {LONG_PROMPT:,}",
        "s",
        Trials.long_first_token_seconds,
        lambda floors: floors.prefill_seconds(LONG_PROMPT),
    ),
    "pause": Measure(
        f"longest pause while {STREAMS} arrive",
        "s",
        Trials.longest_pause_seconds,
        lambda floors: floors.decode_seconds(PROMPT),
    ),
}
MODELS = {"qwen": "Qwen3-0.6B shape", "smol": "SmolLM2"}


@dataclass(frozen=True)
class Row:
    model: str
    measure: str
    ratio: float | None = None  # the target, ours over the peer's
    at_most: float | None = None  # the target, whatever the peer does

    @property
    def name(self) -> str:
        return f"{self.model}-{self.measure}"


ROWS = [
    Row("qwen", "decode", ratio=1.1),
    Row("qwen", "streams", ratio=1.3),
    Row("qwen", "first", ratio=1.0),
    Row("qwen", "long", ratio=1.0),
    Row("smol", "decode", ratio=1.0),
    Row("smol", "streams", ratio=1.3),
    Row("qwen", "pause", ratio=0.1),
    Row("smol", "start", at_most=8),
    Row("qwen", "memory"),
    Row("smol", "memory"),
]
