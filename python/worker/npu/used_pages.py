"""Hand the interpreter only the KV pages that a layer uses.

It keeps two copies of every tensor for each loop iteration that touches it. With a whole pool that would be terabytes,
and even the used pages cost the square of the batch, so a large batch is run a few requests at a time.
"""

from collections.abc import Callable, Iterator, Mapping

import torch

_GROUP_REQUESTS = 16
_GROUP_CONTEXT = 4096  # tokens; a request that is longer runs alone

_PER_TOKEN = ("hidden", "cos", "sin", "slots", "queries", "attended", "next_hidden")
_PER_REQUEST = ("page_table", "context_lens")
_CACHES = ("keys", "values")


def run_on_used_pages(
    run: Callable[[Mapping[str, torch.Tensor]], None], arguments: Mapping[str, torch.Tensor], page_size: int
) -> None:
    """Has the effect of `run(arguments)`, for the arguments of a prefill or decode program."""
    lengths = arguments["context_lens"].tolist()
    starts = arguments.get("query_starts", torch.arange(len(lengths) + 1))
    pools = {name: torch.unflatten(arguments[name], 0, (-1, page_size)) for name in _CACHES}
    for first, end in _groups(lengths):
        part = dict(arguments)
        part |= {name: arguments[name][starts[first] : starts[end]] for name in _PER_TOKEN}
        part |= {name: arguments[name][first:end] for name in _PER_REQUEST}
        if "query_starts" in arguments:
            part["query_starts"] = starts[first : end + 1] - starts[first]

        table, slots = part["page_table"], part["slots"]
        pages = torch.unique(torch.cat([table.flatten(), slots.flatten() // page_size]))
        part["page_table"] = torch.searchsorted(pages, table, out_int32=True)
        part["slots"] = torch.searchsorted(pages, slots // page_size, out_int32=True) * page_size + slots % page_size
        part |= {name: pool[pages].flatten(0, 1) for name, pool in pools.items()}
        run(part)
        for name, pool in pools.items():
            pool[pages] = torch.unflatten(part[name], 0, (-1, page_size))


def _groups(lengths: list[int]) -> Iterator[tuple[int, int]]:
    first = context = 0
    for index, length in enumerate(lengths):
        if index > first and (index - first == _GROUP_REQUESTS or context + length > _GROUP_CONTEXT):
            yield first, index
            first, context = index, 0
        context += length
    yield first, len(lengths)
