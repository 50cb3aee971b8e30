"""Pages on their way down: swapped out for a preempted request, or saved before they are evicted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pypto_serving.core.disk_tier import DiskTier
from pypto_serving.core.executor import Executor
from pypto_serving.core.mover import PageMover
from pypto_serving.core.page_pool import PagePool, pages_for
from pypto_serving.core.prefix_cache import PrefixCache
from pypto_serving.core.request import Request
from pypto_serving.core.stats import EngineStats


@dataclass
class Swap:
    slots: list[int]  # a host page for each of the request's computed pages
    num_tokens: int
    copying: bool


class LowerTiers:
    """Swaps own their host pages; evicted prefixes use whichever are left, and give way to a swap."""

    def __init__(
        self, executor: Executor, cache: PrefixCache, num_host_pages: int, disk: DiskTier | None, stats: EngineStats
    ) -> None:
        self.executor = executor
        self.host = PagePool(num_host_pages)
        self.disk = disk
        self.mover = PageMover()
        self.swaps: dict[int, Swap] = {}
        self._cache = cache
        self._device = cache.pool
        self._stats = stats
        self._num_saving = 0
        self._num_resets = 0
        self._filling: dict[int, list[int]] = {}  # host pages that a save in flight owns

    @property
    def host_is_crowded(self) -> bool:
        """Whether no host page is free now, but some will be when the copies in flight end."""
        return not self.host.num_free and bool(self.host.num_coming or self._filling)

    def holds(self, request: Request, index: int) -> bool:
        """Whether the request's page `index` could be restored."""
        if swap := self.swaps.get(request.id):
            return index * self._cache.block_size < swap.num_tokens
        key = self._cache.reusable_key(request, index)
        return key is not None and (self.host.find(key) is not None or (self.disk is not None and key in self.disk))

    def swap_out(self, request: Request) -> None:
        """Start copying a victim's pages, if there is room for them all. They stay pinned until the copy ends."""
        self._cache.publish(request)
        count = pages_for(request.num_computed, self._cache.block_size)
        keys = request.page_keys[: request.num_published]
        slots = self._cache.match(request, self.host)[: len(keys)]  # a shared prefix is often there already
        if not count or count - len(slots) + self.host.count_free(slots) > self.host.num_free:
            return
        self.host.share(slots)
        pages, keys = request.pages[len(slots) : count].tolist(), keys[len(slots) :]
        new_slots = self.host.allocate(len(pages))
        swap = self.swaps[request.id] = Swap(slots + new_slots, request.num_computed, copying=bool(pages))

        def commit(succeeded: bool) -> None:
            swap.copying = False
            if self.swaps.get(request.id) is not swap:
                return
            if succeeded:
                self._stats.swap_out_pages += len(pages)
                self._publish(new_slots[: len(keys)], keys)
            else:
                self.drop_swap(request)

        if pages:
            pins = [(self._device, pages), (self.host, new_slots)]
            self.mover.start(lambda: self.executor.export_pages(pages, new_slots), pins, commit)

    def drop_swap(self, request: Request) -> None:
        if swap := self.swaps.pop(request.id, None):
            self.host.release(swap.slots)

    def prepare_to_allocate(self, count: int) -> bool:
        """Save the cached pages that allocating `count` would evict. False while waiting would save more."""
        spare = self._device.num_free - self._device.num_unretired
        if count > spare and self.host.num_free:
            self._save(count - spare)
            spare = self._device.num_free - self._device.num_unretired
        return not self._num_saving or count <= spare - self._num_saving

    def save_ahead(self, count: int) -> None:
        """Keep `count` pages ready to be reused. With a disk, save every cached page, so that it outlives us."""
        self.prepare_to_allocate(count)
        if self.disk is not None:
            # Half the host is left alone, or a slow disk would leave no room for swaps and restores.
            while self._device.num_unretired and (room := self.host.num_free - self.host.num_pages // 2) > 0:
                self._save(room)

    def reset(self) -> None:
        self._num_resets += 1
        self.host.forget_keys()
        if self.disk is not None:
            self.disk.clear()

    def owned_slots(self) -> Iterator[int]:
        for slots in (*(swap.slots for swap in self.swaps.values()), *self._filling.values()):
            yield from slots

    def _save(self, count: int) -> None:
        wanted = []
        for page, key in self._device.retire(min(count, self.host.num_free)):
            if (slot := self.host.find(key)) is None:
                wanted.append((page, key))
            else:  # there already, and now the most recently used
                self.host.share([slot])
                self._publish([slot], [key])
                self.host.release([slot])
        wanted.reverse()  # into the order of a prefix, head first
        if not wanted:
            return
        pages, slots = [page for page, _ in wanted], self.host.allocate(len(wanted))
        # The device pages are not pinned, so a decode may take one at any time. Its copy is then thrown away.
        generations, num_resets = [self._device.generations[page] for page in pages], self._num_resets
        self._filling[slots[0]] = slots
        self._num_saving += len(pages)

        def commit(succeeded: bool) -> None:
            self._num_saving -= len(pages)
            if succeeded and num_resets == self._num_resets:
                intact = [at for at, page in enumerate(pages) if self._device.generations[page] == generations[at]]
                self._publish([slots[at] for at in intact], [wanted[at][1] for at in intact])
            self.host.release(self._filling.pop(slots[0]))

        self.mover.start(lambda: self.executor.export_pages(pages, slots), [(self.host, slots)], commit)

    def _publish(self, slots: Sequence[int], keys: Sequence[bytes]) -> None:
        for slot, key in zip(slots, keys, strict=True):
            self.host.publish(slot, key)
        if (disk := self.disk) is not None and slots:
            pages = [self.executor.host_page(slot) for slot in slots]
            self.mover.start(lambda: disk.write(keys, pages), [(self.host, slots)], lambda succeeded: None)
