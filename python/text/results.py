"""What callers get back."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Delta:
    """What one reply has gained since its last delta. The last has a finish reason."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None


@dataclass(frozen=True)
class Completion:
    """One whole reply: its deltas, joined. `token_ids` includes the end token, and `text` does not."""

    prompt_token_ids: list[int]
    text: str
    token_ids: list[int]
    finish_reason: str
    num_cached_tokens: int = field(compare=False)  # prompt tokens that came from the prefix cache
