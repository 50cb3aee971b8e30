"""One step's work, as the scheduler hands it to an executor."""

from array import array
from dataclasses import dataclass, field

import msgspec

from pypto_serving.core.request import NEVER, Request


class Chunk(msgspec.Struct, gc=False):
    """Consecutive tokens of one request.

    A negative id, `~i`, stands for the i-th token that the step before samples; the host has yet to see it.
    """

    start: int
    token_ids: list[int]
    pages: "array[int]"  # the request's own: read it before `launch` returns
    samples: bool

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


@dataclass(slots=True)
class StepPlan:
    chunks: list[Chunk] = field(default_factory=list)
    sampled: list[Request] = field(default_factory=list)  # the owners of the chunks that sample, in order
    num_tokens: int = 0
    scored: dict[int, tuple[Request, int]] = field(default_factory=dict)  # by chunk: whose prompt, from what position

    def add(self, request: Request, count: int) -> None:
        """Take the request's next `count` tokens, and advance it as if they had run."""
        start = request.num_computed
        end = request.num_computed = start + count
        token_ids = request.token_ids[start:end]
        if len(token_ids) < count:
            token_ids.append(~request.sample_index)
        if end > request.next_scored:
            self.scored[len(self.chunks)] = request, request.next_scored
            request.next_scored = end if end < request.num_prompt_tokens - 1 else NEVER
        samples = end == request.num_known
        if samples:
            request.num_known += 1
            request.sample_index = len(self.sampled)
            self.sampled.append(request)
        self.chunks.append(Chunk(start, token_ids, request.pages, samples))
        self.num_tokens += count
