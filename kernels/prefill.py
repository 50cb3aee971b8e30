"""One decoder layer for packed chunks of any length, single tokens included, over each request's cached context."""

from pypto_lib.attention import PagedCache, prefill_attention
from pypto_lib.dsl import BF16, FP32, INT32, pypto
from pypto_lib.program import Dynamic, reads, writes
from pypto_serving.kernels.layer import LayerProgram, after_attention, before_attention
from pypto_serving.kernels.shape import KernelShape
from pypto_serving.kernels.tiles import PREFILL, LayerTiles


def build_prefill(shape: KernelShape, tiles: LayerTiles = PREFILL) -> LayerProgram:
    plan = tiles.attention(shape)

    @pypto.frontend.jit()
    def prefill(
        hidden: reads(FP32, "tokens", shape.hidden),
        cos: reads(FP32, "tokens", shape.head_dim // 2),
        sin: reads(FP32, "tokens", shape.head_dim // 2),
        slots: reads(INT32, "tokens", 1),
        page_table: reads(INT32, "requests", "pages"),
        context_lens: reads(INT32, "requests"),
        query_starts: reads(INT32, Dynamic("requests", 1)),
        mask: reads(FP32, *plan.mask_shape),
        input_norm: reads(BF16, 1, shape.hidden),
        qkv: reads(BF16, shape.qkv_width, shape.hidden),
        q_norm: reads(BF16, 1, shape.head_dim),
        k_norm: reads(BF16, 1, shape.head_dim),
        out: reads(BF16, shape.hidden, shape.q_width),
        post_norm: reads(BF16, 1, shape.hidden),
        gate_up: reads(BF16, 2 * shape.mlp, shape.hidden),
        down: reads(BF16, shape.hidden, shape.mlp),
        keys: writes(BF16, "slots", shape.kv_width),
        values: writes(BF16, "slots", shape.kv_width),
        queries: writes(BF16, "tokens", shape.q_width),
        attended: writes(BF16, "tokens", shape.q_width),
        next_hidden: writes(FP32, "tokens", shape.hidden),
    ):
        cache = PagedCache(keys, values, page_table, context_lens)
        before_attention(shape, tiles.matmul, hidden, cos, sin, slots, input_norm, qkv, q_norm, k_norm, cache, queries)
        prefill_attention(plan, queries, query_starts, cache, mask, attended)
        after_attention(shape, tiles.matmul, hidden, attended, out, post_norm, gate_up, down, next_hidden)

    return LayerProgram(prefill, plan)
