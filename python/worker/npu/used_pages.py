"""Hand the interpreter only the KV pages that a layer uses.

It keeps two copies of every tensor for each loop iteration that touches it. With a whole pool that would be terabytes,
and even the used pages cost the square of the batch, so a large batch is run a few requests at a time.
"""

from collections.abc import Callable, Iterator, Mapping

import torch

_GROUP_REQUESTS = 16
_GROUP_CONTEXT = 4096  # tokens; a request that is longer runs alone
_GROUP_SAMPLES = 16

_PER_TOKEN = ("hidden", "cos", "sin", "normed", "queries", "attended", "residual", "gated", "codes", "token_scales")
_PER_REQUEST = ("page_table", "context_lens")
_PER_SAMPLE = ("sample_rows", "normed", "logits", "top_logits", "top_ids", "greedy_ids")
_CACHES = ("keys", "values")

Run = Callable[[Mapping[str, torch.Tensor]], None]


def run_on_used_pages(run: Run, arguments: Mapping[str, torch.Tensor], page_size: int) -> None:
    """Has the effect of `run(arguments)`, for the arguments of a layers program."""
    starts, layers = arguments["query_starts"], len(arguments["input_norm"])
    pools = {name: torch.unflatten(arguments[name], 0, (layers, -1, page_size)) for name in _CACHES}
    for first, end in _groups(arguments["context_lens"].tolist()):
        tokens = slice(starts[first], starts[end])
        part = dict(arguments)
        part |= {name: arguments[name][tokens] for name in _PER_TOKEN}
        part |= {name: arguments[name][first:end] for name in _PER_REQUEST}
        part["query_starts"] = starts[first : end + 1] - starts[first]

        table, slots = part["page_table"], arguments["slots"].view(layers, -1)[:, tokens]
        slot_pages = slots // page_size
        pages = torch.unique(torch.cat([table.flatten(), slot_pages[0]]))
        part["page_table"] = torch.searchsorted(pages, table, out_int32=True)
        stacked_pages = (torch.arange(layers)[:, None] * pools["keys"].shape[1] + pages).flatten()
        slot_pages = torch.searchsorted(stacked_pages, slot_pages, out_int32=True)
        part["slots"] = (slot_pages * page_size + slots % page_size).view(-1, 1)
        part |= {name: pool[:, pages].flatten(0, 2) for name, pool in pools.items()}
        run(part)
        for name, pool in pools.items():
            pool[:, pages] = torch.unflatten(part[name], 0, (layers, -1, page_size))


def run_on_few_samples(run: Run, arguments: Mapping[str, torch.Tensor]) -> None:
    """The same for the head, whose logits would be copied for each of their rows."""
    for first in range(0, len(arguments["sample_rows"]), _GROUP_SAMPLES):
        run({**arguments, **{name: arguments[name][first : first + _GROUP_SAMPLES] for name in _PER_SAMPLE}})


def _groups(lengths: list[int]) -> Iterator[tuple[int, int]]:
    first = context = 0
    for index, length in enumerate(lengths):
        if index > first and (index - first == _GROUP_REQUESTS or context + length > _GROUP_CONTEXT):
            yield first, index
            first, context = index, 0
        context += length
    yield first, len(lengths)
