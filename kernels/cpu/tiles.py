"""The inner loops, as LLVM vector code. Each output is one chain of multiply-adds in a fixed order.

So no output depends on how many rows share its tile, and that is why a request's logits do not depend on the batch.
A 32-bit word holds two bfloat16 values, and a shift or a mask makes either of them a float32.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pypto_serving.kernels.cpu.jit import LANES, PANEL, TILE_ROWS, TILE_VECTORS

_F32, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_FLOATS, _WORDS = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES)
_CODES = ir.VectorType(ir.IntType(8), LANES)
_VECTOR_BYTES = 4 * LANES
_LINE_BYTES = 64


class _Emitter:
    """Addresses and strides are in bytes."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def offset(self, address: Any, count: Any, stride: Any) -> Any:
        count, stride = (_I64(value) if isinstance(value, int) else value for value in (count, stride))
        return self.builder.add(address, self.builder.mul(count, stride))

    def load(self, address: Any, kind: Any) -> Any:
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=4)

    def store(self, vector: Any, address: Any) -> None:
        self.builder.store(vector, self.builder.inttoptr(address, _FLOATS.as_pointer()), align=4)

    def unpack(self, address: Any) -> list[Any]:
        builder, words = self.builder, self.load(address, _WORDS)
        halves = builder.shl(words, _WORDS([16] * LANES)), builder.and_(words, _WORDS([-1 << 16] * LANES))
        return [builder.bitcast(half, _FLOATS) for half in halves]

    def widen(self, address: Any) -> Any:
        codes = self.builder.load(self.builder.inttoptr(address, _CODES.as_pointer()), align=1)
        return self.builder.sitofp(codes, _FLOATS)

    def broadcast(self, address: Any) -> Any:
        first = self.builder.insert_element(_FLOATS(ir.Undefined), self.load(address, _F32), _I32(0))
        return self.builder.shuffle_vector(first, first, _WORDS([0] * LANES))

    def add_products(self, totals: list[list[Any]], x: Any, x_stride: Any, vectors: list[Any]) -> None:
        """To each row of `totals`, add `vectors` times that row's value of `x`."""
        # Fused where the processor can; `fma` proper would be a library call where it cannot.
        multiply_add = self._function(f"llvm.fmuladd.v{LANES}f32", _FLOATS, [_FLOATS] * 3)
        for row, sums in enumerate(totals):
            value = self.broadcast(self.offset(x, row, x_stride))
            for total, vector in zip(sums, vectors, strict=True):
                self.builder.store(self.builder.call(multiply_add, [value, vector, self.builder.load(total)]), total)

    def places(self, totals: list[list[Any]], y: Any, y_stride: Any) -> list[tuple[Any, int, Any]]:
        """Each total, its column, and its address in `y`."""
        return [
            (total, column, self.offset(self.offset(y, row, y_stride), column, _VECTOR_BYTES))
            for row, sums in enumerate(totals)
            for column, total in enumerate(sums)
        ]

    def prefetch(self, address: Any) -> None:
        pointer = self.builder.inttoptr(address, ir.IntType(8).as_pointer())
        prefetch = self._function("llvm.prefetch.p0", ir.VoidType(), [pointer.type, _I32, _I32, _I32])
        self.builder.call(prefetch, [pointer, _I32(0), _I32(3), _I32(1)])

    def zeros(self, rows: int) -> list[list[Any]]:
        zero = _FLOATS([0.0] * LANES)
        return [[cgutils.alloca_once_value(self.builder, zero) for _ in range(TILE_VECTORS)] for _ in range(rows)]

    def each_row_count(self, rows: Any) -> Iterator[int]:
        """Emits the caller's loop body once for each count, and a jump to the right one."""
        builder = self.builder
        end = builder.append_basic_block()
        switch = builder.switch(rows, end)
        for count in range(1, TILE_ROWS + 1):
            switch.add_case(count, block := builder.append_basic_block())
            builder.position_at_end(block)
            yield count
            builder.branch(end)
        builder.position_at_end(end)

    def _function(self, name: str, result: Any, parameters: list[Any]) -> Any:
        return cgutils.get_or_insert_function(self.builder.module, ir.FunctionType(result, parameters), name)


def _on_integers(emit: Callable[..., None], count: int) -> tuple[Any, Any]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emit(_Emitter(builder), *arguments)
        return context.get_dummy_value()

    return types.void(*[types.int64] * count), generate


def _emit_product(emitter: _Emitter, *arguments: Any) -> None:
    rows, depth, x, x_stride, w, w_stride, ahead, y, y_stride, accumulate = arguments
    builder = emitter.builder
    for count in emitter.each_row_count(rows):
        totals = emitter.zeros(count)
        places = emitter.places(totals, y, y_stride)
        with builder.if_then(builder.icmp_signed("!=", accumulate, _I64(0))):
            for total, _, place in places:
                builder.store(emitter.load(place, _FLOATS), total)
        with cgutils.for_range(builder, depth) as loop:
            words = emitter.offset(w, loop.index, w_stride)
            for line in range(0, TILE_VECTORS // 2 * _VECTOR_BYTES, _LINE_BYTES):
                emitter.prefetch(emitter.offset(builder.add(words, ahead), 1, line))
            addresses = (emitter.offset(words, index, _VECTOR_BYTES) for index in range(TILE_VECTORS // 2))
            weights = [half for address in addresses for half in emitter.unpack(address)]
            emitter.add_products(totals, emitter.offset(x, loop.index, 4), x_stride, weights)
        for total, _, place in places:
            emitter.store(builder.load(total), place)


def _emit_int8_product(emitter: _Emitter, *arguments: Any) -> None:
    rows, depth, x, x_stride, w, scales, ahead, y, y_stride, accumulate = arguments
    builder = emitter.builder
    for count in emitter.each_row_count(rows):
        totals = emitter.zeros(count)
        with cgutils.for_range(builder, depth) as loop:
            codes = emitter.offset(w, loop.index, PANEL)
            emitter.prefetch(builder.add(codes, ahead))
            weights = [emitter.widen(emitter.offset(codes, index, LANES)) for index in range(TILE_VECTORS)]
            emitter.add_products(totals, emitter.offset(x, loop.index, 4), x_stride, weights)
        for total, column, place in emitter.places(totals, y, y_stride):
            result = builder.fmul(
                builder.load(total), emitter.load(emitter.offset(scales, column, _VECTOR_BYTES), _FLOATS)
            )
            added = builder.fadd(emitter.load(place, _FLOATS), result)
            emitter.store(builder.select(builder.icmp_signed("!=", accumulate, _I64(0)), added, result), place)


def _emit_scores(emitter: _Emitter, *arguments: Any) -> None:
    rows, num_pairs, q, q_stride, runs, key_stride, y, y_stride = arguments
    builder = emitter.builder
    keys, places, upcoming = (
        [emitter.load(emitter.offset(runs, part * TILE_VECTORS + index, 8), _I64) for index in range(TILE_VECTORS)]
        for part in range(3)
    )
    for count in emitter.each_row_count(rows):
        totals = emitter.zeros(count)
        with cgutils.for_range(builder, num_pairs) as loop:
            for run in upcoming:
                emitter.prefetch(emitter.offset(run, loop.index, key_stride))
            for half in range(2):
                values = [emitter.unpack(emitter.offset(run, loop.index, key_stride))[half] for run in keys]
                emitter.add_products(
                    totals, emitter.offset(emitter.offset(q, loop.index, 8), half, 4), q_stride, values
                )
        for row in range(count):
            for total, place in zip(totals[row], places, strict=True):
                emitter.store(builder.load(total), emitter.offset(emitter.offset(y, row, y_stride), place, 4))


@intrinsic
def product_tile(
    _: Any,
    rows: Any,
    depth: Any,
    x: Any,
    x_stride: Any,
    w: Any,
    w_stride: Any,
    ahead: Any,
    y: Any,
    y_stride: Any,
    accumulate: Any,
) -> Any:
    """y[:rows, :PANEL] (+)= x[:rows, :depth] @ w, prefetching `ahead` bytes past each row of `w`."""
    return _on_integers(_emit_product, 10)


@intrinsic
def int8_tile(
    _: Any,
    rows: Any,
    depth: Any,
    x: Any,
    x_stride: Any,
    w: Any,
    scales: Any,
    ahead: Any,
    y: Any,
    y_stride: Any,
    accumulate: Any,
) -> Any:
    """As `product_tile`, for a panel of int8 codes with a scale for each output."""
    return _on_integers(_emit_int8_product, 10)


@intrinsic
def score_tile(
    _: Any, rows: Any, num_pairs: Any, q: Any, q_stride: Any, runs: Any, key_stride: Any, y: Any, y_stride: Any
) -> Any:
    """Queries times TILE_VECTORS runs of LANES keys.

    `runs` holds the runs' addresses, then their columns in `y`, then the addresses to prefetch.
    """
    return _on_integers(_emit_scores, 8)
