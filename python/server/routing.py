"""Which replica gets a request."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence

from pypto_serving.core.request import NewRequest
from pypto_serving.server.replica import Replica

# For a prompt that it holds whole, a replica may have this many requests more than the least busy, and this share more.
_SLACK_REQUESTS, _SLACK_SHARE = 4, 0.5


class RoundRobin:
    def __init__(self) -> None:
        self._turns = itertools.count()
        self._last_turn: dict[Replica, int] = {}

    def choose(self, request: NewRequest, loads: Mapping[Replica, int]) -> Replica:
        """`loads` has the candidates, each with its number of requests."""
        chosen = min(loads, key=lambda replica: self._last_turn.get(replica, -1))
        self._last_turn[chosen] = next(self._turns)
        return chosen

    def forget(self, replica: Replica) -> None:
        """Its cache has been emptied."""


class PrefixAffinity(RoundRobin):
    """Remembers the prompts sent to each replica, as many pages as it can hold. A wrong guess costs only a miss."""

    def __init__(self) -> None:
        super().__init__()
        self._pages: dict[Replica, OrderedDict[int, None]] = {}

    def choose(self, request: NewRequest, loads: Mapping[Replica, int]) -> Replica:
        keys = list(_page_keys(request, next(iter(loads)).registration.limits.block_size))
        held = {replica: self._count_held(replica, keys) for replica in loads}
        least = min(loads.values())
        held_by_idlest = max(held[replica] for replica in loads if loads[replica] == least)

        def is_worth_its_load(replica: Replica) -> bool:
            if least < replica.registration.limits.max_num_seqs <= loads[replica]:
                return False  # it would queue there, and run at once elsewhere
            share_saved = (held[replica] - held_by_idlest) / max(len(keys), 1)
            return loads[replica] - least <= share_saved * (_SLACK_REQUESTS + _SLACK_SHARE * least)

        ranks = {replica: (-held[replica], loads[replica]) for replica in loads if is_worth_its_load(replica)}
        best = min(ranks.values())
        chosen = super().choose(request, {replica: loads[replica] for replica in ranks if ranks[replica] == best})
        self._remember(chosen, keys)
        return chosen

    def forget(self, replica: Replica) -> None:
        self._pages.pop(replica, None)

    def _count_held(self, replica: Replica, keys: Sequence[int]) -> int:
        return len(list(itertools.takewhile(self._pages.get(replica, ()).__contains__, keys)))

    def _remember(self, replica: Replica, keys: Sequence[int]) -> None:
        pages = self._pages.setdefault(replica, OrderedDict())
        for key in reversed(keys):  # so that a head outlasts its tail, as in the cache
            pages[key] = None
            pages.move_to_end(key)
        while len(pages) > replica.registration.num_kv_pages + replica.registration.num_host_pages:
            pages.popitem(last=False)


class LeastBusy(RoundRobin):
    """For replicas that cache nothing."""

    def choose(self, request: NewRequest, loads: Mapping[Replica, int]) -> Replica:
        least = min(loads.values())
        return super().choose(request, {replica: load for replica, load in loads.items() if load == least})


def _page_keys(request: NewRequest, block_size: int) -> Iterator[int]:
    key, token_ids = hash(request.params.cache_salt), request.prompt_token_ids
    for end in range(block_size, len(token_ids), block_size):
        yield (key := hash((key, *token_ids[end - block_size : end])))
