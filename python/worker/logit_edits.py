"""What requests do to their logits before a token is drawn: bias, penalties, held-back end tokens and masks."""

from collections import Counter
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch

from pypto_serving.core.request import Request

Upload = Callable[[torch.Tensor], torch.Tensor]

_HELD_BACK = -1e9  # not -inf: where a grammar allows nothing but an end token, it must still win


class _Counts:
    """Kept between steps, so that a step's cost follows the distinct tokens and not the context."""

    def __init__(self, request: Request) -> None:
        self.in_prompt = set(request.token_ids[: request.num_prompt_tokens])
        self.in_reply: Counter[int] = Counter()
        self.length = request.num_prompt_tokens


_COUNTS: "WeakKeyDictionary[Request, _Counts]" = WeakKeyDictionary()


def edit_logits(logits: torch.Tensor, requests: Sequence[Request], upload: Upload) -> list[int]:
    """Change `logits` in place; returns the rows that changed."""
    edited, masked, masks = [], [], []
    for row, request in enumerate(requests):
        changed = _edit_row(logits[row], request, upload) if request.edits_logits else False
        if request.guide is not None and (allowed := request.guide.allowed()) is not None:
            masked.append(row)
            masks.append(np.asarray(allowed))
        elif changed:
            edited.append(row)
    if masked:
        rows = upload(torch.tensor(masked))
        logits[rows] = logits[rows].masked_fill_(upload(torch.from_numpy(~np.stack(masks))), -torch.inf)
    return edited + masked


def _edit_row(logits: torch.Tensor, request: Request, upload: Upload) -> bool:
    params = request.params
    counts = _COUNTS.get(request) or _COUNTS.setdefault(request, _Counts(request))
    counts.in_reply.update(request.token_ids[counts.length :])
    counts.length = len(request.token_ids)

    if repeats := params.repetition_penalty not in (None, 1):
        seen = upload(torch.from_numpy(np.fromiter(counts.in_prompt.union(counts.in_reply), np.int64)))
        values, penalty = logits[seen], params.repetition_penalty or 1
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty)

    added = dict(params.logit_bias)
    presence, frequency = params.presence_penalty or 0, params.frequency_penalty or 0
    if presence or frequency:
        for token_id, count in counts.in_reply.items():
            added[token_id] = added.get(token_id, 0) - presence - frequency * count
    if counts.length - request.num_prompt_tokens < params.min_tokens:
        added |= {token_id: _HELD_BACK for token_id in request.end_token_ids if 0 <= token_id < len(logits)}
    if added:
        token_ids = upload(torch.from_numpy(np.fromiter(added, np.int64)))
        logits[token_ids] += upload(torch.from_numpy(np.fromiter(added.values(), np.float32)))
    return repeats or bool(added)
