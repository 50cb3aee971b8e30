"""What a request asks for, besides its prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

from pypto_serving.core.errors import InvalidRequestError
from pypto_serving.core.options import option, options_of

_INT64 = 2**63


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens and when to stop. None takes the model's own default (generation_config.json)."""

    max_tokens: int | None = option(None, "Most tokens to generate. Default: all that fit.", at_least=1)
    temperature: float | None = option(None, "0 is greedy.", at_least=0, at_most=100)
    top_p: float | None = option(None, "Keep the likeliest tokens up to this probability.", at_least=0, at_most=1)
    top_k: int | None = option(None, "Keep this many tokens; 0 or -1 keeps all.", at_least=-1, at_most=_INT64 - 1)
    seed: int | None = option(None, "Makes sampling repeatable.", at_least=-_INT64, at_most=2 * _INT64 - 1)
    ignore_eos: bool = option(False, "Go on past the model's end tokens.")
    priority: int = option(0, "Lower runs sooner, under the priority policy.", at_least=-_INT64, at_most=_INT64 - 1)
    cache_salt: str | None = option(None, "Only requests with the same salt share cached pages.")
    stop: Sequence[str] = ()
    """Strings that end the output and are left out of it. One string counts as a list of one."""

    def __post_init__(self) -> None:
        for declared in _OPTIONS:
            value = getattr(self, declared.name)
            if fault := declared.fault(value):
                raise InvalidRequestError(f"{declared.name} must be {fault}, not {value!r}.", declared.name)
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        if not all(isinstance(text, str) and text for text in stop):
            raise InvalidRequestError("Each stop string must be non-empty text.", "stop")
        object.__setattr__(self, "stop", stop)


_OPTIONS = tuple(options_of(SamplingParams))
