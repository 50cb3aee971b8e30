"""Choosing tokens from logits, on the device and without waiting for it."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from pypto_serving.core.request import Request
from pypto_serving.worker.logit_edits import edit_logits

_GREEDY_BELOW = 1e-5  # dividing logits by less could overflow


def sample_tokens(
    logits: torch.Tensor,
    greedy: torch.Tensor,
    requests: Sequence[Request],
    upload: Callable[[torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """One int32 token for each row of `logits`; `greedy` holds the rows' likeliest tokens. Both are overwritten."""
    vocab_size = logits.shape[1]
    if edited := edit_logits(logits, requests, upload):
        rows = upload(torch.tensor(edited))
        greedy[rows] = logits[rows].argmax(-1).int()
    # Rows are grouped by the candidates they need, so a row's arithmetic does not depend on its neighbours.
    groups: dict[int | None, list[tuple[float, ...]]] = defaultdict(list)
    for row, request in enumerate(requests):
        params = request.params
        temperature = 1.0 if params.temperature is None else params.temperature
        top_p = 1.0 if params.top_p is None else params.top_p
        top_k = params.top_k if params.top_k and 0 < params.top_k < vocab_size else None
        if temperature >= _GREEDY_BELOW:
            num_ranked = top_k or (vocab_size if top_p < 1 else None)
            uniform = draw(request.seed, len(request.token_ids))
            groups[num_ranked].append((row, temperature, top_p, params.min_p or 0.0, uniform))
    for num_ranked, settings in groups.items():
        columns = upload(torch.tensor(settings, dtype=torch.float32))
        rows = columns[:, 0].long()
        greedy[rows] = _sample(logits[rows], num_ranked, columns[:, 1:]).int()
    return greedy


def draw(seed: int, position: int) -> float:
    """A uniform number in (0, 1] that depends on nothing else, so it survives batching and preemption."""
    digest = hashlib.blake2b(f"{seed}:{position}".encode(), digest_size=3).digest()
    return (int.from_bytes(digest, "little") + 1) / (1 << 24)


def _sample(logits: torch.Tensor, num_ranked: int | None, settings: torch.Tensor) -> torch.Tensor:
    temperature, top_p, min_p, uniform = torch.split(settings, 1, dim=1)
    token_ids = None
    if num_ranked is not None:
        logits, token_ids = logits.topk(num_ranked)
    weights = ((logits - logits.amax(-1, keepdim=True)) / temperature).exp_()  # the likeliest weighs 1
    cumulative = weights.masked_fill_(weights < min_p, 0).cumsum_(-1)
    mass = cumulative[:, -1:]
    if token_ids is not None:
        mass = cumulative.gather(1, _first_reaching(cumulative, top_p * mass))
    chosen = _first_reaching(cumulative, uniform * mass)
    return (chosen if token_ids is None else token_ids.gather(1, chosen))[:, 0]


def _first_reaching(cumulative: torch.Tensor, level: torch.Tensor) -> torch.Tensor:
    return (cumulative < level).sum(-1, keepdim=True)
