"""A request as the engine sees it: token ids in, token ids out."""

import secrets
from array import array
from collections.abc import Sequence
from typing import Literal

import msgspec

from pypto_serving.core.errors import InvalidRequestError
from pypto_serving.core.sampling import SamplingParams

FinishReason = Literal["stop", "length", "abort", "error"]
Rank = tuple[int, int]


class NewRequest(msgspec.Struct, tag=True, array_like=True):
    request_id: int
    prompt_token_ids: list[int]
    params: SamplingParams
    end_token_ids: frozenset[int] = frozenset()


class FirstTokenFacts(msgspec.Struct, array_like=True, gc=False):
    num_cached_tokens: int
    queue_seconds: float


class TokenOutput(msgspec.Struct, array_like=True, gc=False):
    """What a step added to one request. A request's last output, and no other, has a finish reason."""

    request_id: int
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    error: str | None = None
    first: FirstTokenFacts | None = None


def check_prompt(token_ids: Sequence[int], max_model_len: int, vocab_size: int, param: str = "prompt") -> None:
    if not token_ids:
        raise InvalidRequestError("The prompt is empty.", param)
    if len(token_ids) >= max_model_len:
        raise InvalidRequestError(
            f"The prompt has {len(token_ids)} tokens, but the maximum context length is {max_model_len} tokens "
            "and the reply needs at least one.",
            param,
            "context_length_exceeded",
        )
    for token_id in (min(token_ids), max(token_ids)):
        if not 0 <= token_id < vocab_size:
            raise InvalidRequestError(f"Token id {token_id} is outside the vocabulary, 0 to {vocab_size - 1}.", param)


class Request:
    """A live request. Steps close the gap between its known tokens and its computed ones."""

    def __init__(self, new: NewRequest, max_model_len: int) -> None:
        self.id = new.request_id
        self.params = new.params
        self.end_token_ids = new.end_token_ids
        self.seed = secrets.randbits(64) if new.params.seed is None else new.params.seed
        self.token_ids = list(new.prompt_token_ids)
        self.num_prompt_tokens = len(self.token_ids)
        self.max_length = min(max_model_len, self.num_prompt_tokens + (new.params.max_tokens or max_model_len))
        self.finished = False

        self.num_known = self.num_prompt_tokens  # counts the tokens that steps in flight will sample
        self.num_computed = 0  # tokens whose KV is in the pages, or will be once the steps in flight end
        self.sample_index = 0  # its place among the samples of its latest step
        self.pages = array("i")  # an array, so that a step's page table is built by block copies
        self.page_keys: list[bytes] = []
        self.num_published = 0  # leading pages that the prefix cache has been told of

        self.rank: Rank = (0, 0)
        self.may_restore = True
        self.restore_deadline: float | None = None  # set while its restore waits for room

        self.arrived_at = 0.0
        self.queue_seconds: float | None = None  # this and the next are set when it first runs
        self.num_cached_tokens = 0
        self.hit_tokens: dict[str, int] = {}  # by tier

    def append(self, token_id: int) -> FinishReason | None:
        self.token_ids.append(token_id)
        if token_id in self.end_token_ids:
            return "stop"
        return "length" if len(self.token_ids) >= self.max_length else None
