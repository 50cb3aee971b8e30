"""The parts of a decoder layer before and after attention, which prefill and decode share.

The residual stream stays in fp32: some models carry outliers so large that bf16 would drop what a layer adds to them.
"""

from typing import Any

from pypto_lib.attention import AttentionPlan, PagedCache
from pypto_lib.dsl import BF16, Tensor, pypto
from pypto_lib.linear import gated_mlp, linear
from pypto_lib.lookup import put_rows
from pypto_lib.norm import norm_for_matmul
from pypto_lib.program import Program
from pypto_lib.rope import rotate_heads
from pypto_lib.rows import row_tiles, tile_elementwise, tile_whole_rows
from pypto_serving.kernels.shape import KernelShape
from pypto_serving.kernels.tiles import MatmulTiles


class LayerProgram(Program):
    """A program that runs one decoder layer over the paged cache."""

    def __init__(self, kernel: Any, attention: AttentionPlan) -> None:
        super().__init__(kernel)
        self.attention = attention


def before_attention(
    shape: KernelShape,
    tiles: MatmulTiles,
    hidden: Tensor,
    cos: Tensor,
    sin: Tensor,
    slots: Tensor,
    input_norm: Tensor,
    qkv: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    cache: PagedCache,
    queries: Tensor,
) -> None:
    """Write each token's rotated query to `queries`, and its key and value to its slot of the cache."""
    q_gain, k_gain = (q_norm, k_norm) if shape.qk_norm else (None, None)
    for rows in row_tiles(hidden.shape[0], tiles.rows, "project_qkv"):
        projected = linear(norm_for_matmul(rows.read(hidden), input_norm, shape.eps), qkv, rows, tiles.cube)
        angles = rows.read(cos), rows.read(sin)
        q = rotate_heads(rows.columns(projected, 0, shape.q_width), *angles, q_gain, shape.eps, rows)
        rows.write_side_by_side(q, queries)
        k = rotate_heads(rows.columns(projected, shape.q_width, shape.kv_width), *angles, k_gain, shape.eps, rows)
        put_rows(cache.keys, slots, rows.trim(pypto.concat(k, -1)), rows)
        tile_whole_rows(rows.size, shape.kv_width)
        v = pypto.cast(rows.columns(projected, shape.q_width + shape.kv_width, shape.kv_width), BF16)
        put_rows(cache.values, slots, rows.trim(v), rows)


def after_attention(
    shape: KernelShape,
    tiles: MatmulTiles,
    hidden: Tensor,
    attended: Tensor,
    out: Tensor,
    post_norm: Tensor,
    gate_up: Tensor,
    down: Tensor,
    next_hidden: Tensor,
) -> None:
    """Add the attention's projection and then the MLP to the residual stream."""
    # The barrier: attention wrote `attended` at offsets read from tensors, in tiles unlike these.
    for rows in row_tiles(hidden.shape[0], tiles.rows, "feed_forward", after_barrier=True):
        projected = linear(rows.read(attended), out, rows, tiles.cube)
        tile_whole_rows(rows.size, shape.hidden)
        residual = rows.read(hidden) + projected
        update = gated_mlp(norm_for_matmul(residual, post_norm, shape.eps), gate_up, down, rows, tiles.cube)
        tile_elementwise(rows.size)
        rows.write(rows.trim(residual) + update, next_hidden)
