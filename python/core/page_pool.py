"""Which KV pages are free."""

from collections.abc import Iterable, Reversible


def pages_for(num_tokens: int, block_size: int) -> int:
    return -(-num_tokens // block_size)


class PagePool:
    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        # A stack: reusing the latest freed page keeps untouched host pages out of memory.
        self._free = list(range(num_pages - 1, -1, -1))

    @property
    def num_free(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int]:
        if count > self.num_free:
            raise MemoryError(f"{count} pages were asked for and {self.num_free} are free")
        return [self._free.pop() for _ in range(count)]

    def release(self, pages: Reversible[int]) -> None:
        self._free.extend(reversed(pages))

    def audit(self, held: Iterable[int]) -> None:
        """Raise unless every page is either free or in `held`, exactly once."""
        if sorted([*held, *self._free]) != list(range(self.num_pages)):
            raise AssertionError("a page is lost or has two owners")
