"""Grouped-query attention over a paged KV cache, by online softmax.

Each block of keys and values is gathered once for all the query heads that share it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from pypto_lib.dsl import BF16, FP32, Scalar, Tensor, pypto
from pypto_lib.linear import CubeTile
from pypto_lib.rows import RowTile, row_tiles, tile_whole_rows

_HIDDEN = -1e30  # finite, so that a row with no visible key in a block gives zeros and not NaN


@dataclass(frozen=True)
class AttentionPlan:
    """The static sizes of an attention loop."""

    kv_heads: int
    group: int  # query heads per KV head
    head_dim: int
    page_size: int
    block_pages: int  # pages per softmax step
    query_tokens: int  # tokens per query tile

    @property
    def block(self) -> int:
        return self.block_pages * self.page_size

    @property
    def mask_shape(self) -> tuple[int, int]:
        return self.query_tokens, 2 * self.block + self.query_tokens

    def causal_mask(self) -> torch.Tensor:
        """A constant band that holds, as a window, the mask of any query tile against any block of keys.

        Column `block` stands for the key at the position of the tile's first token.
        """
        return torch.full(self.mask_shape, _HIDDEN).triu(self.block + 1)


@dataclass(frozen=True)
class PagedCache:
    keys: Tensor  # [slots, kv_heads * head_dim]
    values: Tensor
    page_table: Tensor  # [requests, pages]
    context_lens: Tensor  # [requests], this step's tokens included


def decode_attention(plan: AttentionPlan, queries: Tensor, cache: PagedCache, out: Tensor) -> None:
    """Row `r` of `queries` is the last token of request `r`, and sees all its context."""
    for request in _requests(cache):
        for kv_head in _kv_heads(plan):
            _attend(plan, [_HeadsOfToken(plan, queries, out, request, kv_head)], cache, request, kv_head)


def prefill_attention(
    plan: AttentionPlan, queries: Tensor, query_starts: Tensor, cache: PagedCache, mask: Tensor, out: Tensor
) -> None:
    """Rows `query_starts[r]:query_starts[r + 1]` are the last tokens of request `r`; each sees those before it."""
    for request in _requests(cache):
        first_row = query_starts[request]
        count = query_starts[request + 1] - first_row
        cached = cache.context_lens[request] - count
        for tile in row_tiles(count, plan.query_tokens, "query_tile"):
            tokens = RowTile(first_row + tile.start, tile.size, tile.valid)
            causal = _Causal(mask, cached + tile.start, tokens)
            for kv_head in _kv_heads(plan):
                heads = [kv_head * plan.group + index for index in range(plan.group)]
                tiles = [_TokensOfHead(plan, queries, out, tokens, head) for head in heads]
                _attend(plan, tiles, cache, request, kv_head, causal)


def _requests(cache: PagedCache) -> Iterable[Scalar]:
    # The barrier: the cache was just written through indices, so no offset tells the scheduler which rows changed.
    count = cache.context_lens.shape[0]
    yield from pypto.loop(count, name="request", idx_name="request_index", submit_before_loop=True)


def _kv_heads(plan: AttentionPlan) -> Iterable[Scalar]:
    yield from pypto.loop(plan.kv_heads, name="kv_head", idx_name="kv_head_index")


class _QueryTile(Protocol):
    """Queries [rows, head_dim] that share a KV head, and the place for their result."""

    @property
    def rows(self) -> RowTile: ...

    def load(self) -> Tensor: ...

    def store(self, result: Tensor) -> None: ...


@dataclass(frozen=True)
class _HeadsOfToken:
    plan: AttentionPlan
    queries: Tensor
    out: Tensor
    token: Scalar
    kv_head: Scalar

    @property
    def rows(self) -> RowTile:
        return RowTile(0, self.plan.group, self.plan.group)

    def load(self) -> Tensor:
        width = self.plan.group * self.plan.head_dim
        heads = pypto.view(self.queries, [1, width], [self.token, self.kv_head * width], valid_shape=[1, width])
        return pypto.reshape(heads, [self.plan.group, self.plan.head_dim])

    def store(self, result: Tensor) -> None:
        width = self.plan.group * self.plan.head_dim
        pypto.assemble(pypto.reshape(result, [1, width]), [self.token, self.kv_head * width], self.out)


@dataclass(frozen=True)
class _TokensOfHead:
    """One head to a tile, because lowering loses the valid rows of a tile that is reshaped or stacked."""

    plan: AttentionPlan
    queries: Tensor
    out: Tensor
    rows: RowTile
    head: Scalar

    def load(self) -> Tensor:
        rows, dim = self.rows, self.plan.head_dim
        return pypto.view(self.queries, [rows.size, dim], [rows.start, self.head * dim], valid_shape=[rows.valid, dim])

    def store(self, result: Tensor) -> None:
        pypto.assemble(result, [self.rows.start, self.head * self.plan.head_dim], self.out)


@dataclass(frozen=True)
class _Causal:
    band: Tensor
    first_position: Scalar
    tokens: RowTile

    def mask(self, keys: RowTile) -> Tensor:
        shift = (keys.size + keys.start - self.first_position).max(0)
        shape, valid = [self.tokens.size, keys.size], [self.tokens.valid, keys.valid]
        return pypto.view(self.band, shape, [0, shift], valid_shape=valid)


class _OnlineSoftmax:
    """The softmax-weighted sum of values, built one block of keys at a time."""

    def __init__(self, rows: RowTile, head_dim: int) -> None:
        self._rows = rows
        self._weighted = pypto.tensor([rows.size, head_dim], FP32, "weighted")
        self._total = pypto.tensor([rows.size, 1], FP32, "total")
        self._peak = pypto.tensor([rows.size, 1], FP32, "peak")

    def add(self, scores: Tensor, values: Tensor, *, first: bool) -> None:
        trim = self._rows.trim
        peak = pypto.amax(scores, -1, keepdim=True)
        if not first:
            old_peak = trim(self._peak)
            peak = pypto.maximum(peak, old_peak)
        weights = pypto.exp(scores - peak)
        weighted = pypto.matmul(pypto.cast(weights, BF16), values, FP32)
        total = pypto.sum(weights, -1, keepdim=True)
        if not first:
            decay = pypto.exp(old_peak - peak)
            weighted = trim(self._weighted) * decay + weighted
            total = trim(self._total) * decay + total
        self._weighted[:], self._total[:], self._peak[:] = weighted, total, peak

    def result(self) -> Tensor:
        return pypto.cast(self._weighted / self._total, BF16)


def _attend(
    plan: AttentionPlan,
    tiles: Sequence[_QueryTile],
    cache: PagedCache,
    request: Scalar,
    kv_head: Scalar,
    causal: _Causal | None = None,
) -> None:
    length = causal.first_position + causal.tokens.valid if causal else cache.context_lens[request]
    height = tiles[0].rows.size
    cube_rows = min(128, -(-height // 16) * 16)
    # Only the loop below touches these sums. A second loop that read them would race with the next KV head.
    sums = [_OnlineSoftmax(tile.rows, plan.head_dim) for tile in tiles]
    for block in pypto.loop(pypto.ceildiv(length, plan.block), name="key_block", idx_name="key_block_index"):
        keys = RowTile(block * plan.block, plan.block, (length - block * plan.block).min(plan.block))
        k, v = _gather_block(plan, cache, request, kv_head, keys)
        tile_whole_rows(height, max(plan.block, plan.head_dim))
        CubeTile((cube_rows, cube_rows), (128, 128), (256, 256)).apply()
        scores = [_score(tile, k, keys) for tile in tiles]
        if causal:
            mask = causal.mask(keys)
            scores = [score + mask for score in scores]
        CubeTile((cube_rows, cube_rows), (256, 512), (128, 128)).apply()
        # PyPTO traces this body once for each outcome of the two conditions.
        first = bool(pypto.cond(pypto.is_loop_begin(block)))
        for softmax, score in zip(sums, scores, strict=True):
            softmax.add(score, v, first=first)
        if pypto.cond(pypto.is_loop_end(block)):
            for softmax, tile in zip(sums, tiles, strict=True):
                tile.store(softmax.result())


def _score(tile: _QueryTile, k: Tensor, keys: RowTile) -> Tensor:
    products = pypto.matmul(tile.load(), k, FP32, b_trans=True)
    # The view carries the valid rows and keys from the cube's tiles to the vector tiles.
    products = pypto.view(products, products.shape, [0, 0], valid_shape=[tile.rows.valid, keys.valid])
    return products * k.shape[1] ** -0.5


def _gather_block(
    plan: AttentionPlan, cache: PagedCache, request: Scalar, kv_head: Scalar, keys: RowTile
) -> tuple[Tensor, Tensor]:
    """One KV head's keys and values at the positions `keys`, each as [block, head_dim]."""
    size, dim = plan.page_size, plan.head_dim
    # Past the end of the context, load its last page again: the page table's later entries may not exist.
    first, last = keys.start // size, (keys.start + keys.valid - 1) // size
    pages = [cache.page_table[request, (first + index).min(last)] for index in range(plan.block_pages)]
    pypto.set_vec_tile_shapes(min(size, 128), dim)

    def gather(source: Tensor) -> Tensor:
        block = pypto.tensor([plan.block, dim], BF16, "block")
        for index, page in enumerate(pages):
            pypto.assemble(pypto.view(source, [size, dim], [page * size, kv_head * dim]), [index * size, 0], block)
        return keys.trim(block)

    return gather(cache.keys), gather(cache.values)
