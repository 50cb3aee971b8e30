"""A whole forward pass, run by several threads at once.

It is a chain of stages, each a number of independent jobs. A thread claims jobs until none is left, and moves on
when all are done. Nobody waits for a thread as such, so one that the system has paused costs only the job it holds.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import int64

from pypto_serving.kernels.cpu import layout
from pypto_serving.kernels.cpu.attention import QUERY_ROWS, attend, lay_out_scratch, store_token
from pypto_serving.kernels.cpu.jit import PANEL, TILE_ROWS, compiled, entry_point
from pypto_serving.kernels.cpu.layout import Buffers, Cache, Model, compiled_padded, packed_index
from pypto_serving.kernels.cpu.operations import linear, panel_address, rms_norm, swiglu
from pypto_serving.kernels.cpu.primitives import (
    fetch_add,
    floats,
    from_bfloat16,
    halves,
    load_acquire,
    longs,
    yield_core,
)

_STAGES_A_LAYER = 8
_STAGE_BYTES = 128  # its two counters, jobs claimed and jobs done, have a cache line each
_PRODUCT_ROWS = 16 * TILE_ROWS
_TOKENS_A_JOB = 16
_SPINS_BEFORE_YIELDING = 2000


class _Thread(NamedTuple):
    team_size: int
    spare: int  # room for one job's outputs


def new_counters(num_layers: int) -> Any:
    return np.zeros((num_layers * _STAGES_A_LAYER + 3) * _STAGE_BYTES // 8, np.int64)


@compiled
def _jobs(stage: int, count: int) -> Any:
    """Those of a stage's jobs that this thread claims. It ends only when every thread's are done."""
    done = stage + _STAGE_BYTES // 2
    job = fetch_add(stage, 1)
    while job < count:
        yield job
        fetch_add(done, 1)
        job = fetch_add(stage, 1)
    spins = 0
    while load_acquire(done) < count:
        spins += 1
        if spins > _SPINS_BEFORE_YIELDING:
            yield_core()


@compiled
def _norm(stage: int, model: Model, buffers: Buffers, gain: int, eps: float, rows: Any) -> None:
    """Row i of the result is from row rows[i] of the residual stream."""
    width = 4 * compiled_padded(model.hidden)
    for job in _jobs(stage, -(-len(rows) // _TOKENS_A_JOB)):
        for row in range(job * _TOKENS_A_JOB, min((job + 1) * _TOKENS_A_JOB, len(rows))):
            rms_norm(buffers.hidden + rows[row] * width, gain, buffers.normed + row * width, model.hidden, eps)


@compiled
def _product(
    stage: int, thread: _Thread, x: int, rows: int, depth: int, matrix: int, up: int, y: int, outputs: int, add: int
) -> None:
    """With a matrix `up`, the result is the gated product of the two."""
    x_width, y_width, blocks = compiled_padded(depth), compiled_padded(outputs), -(-rows // _PRODUCT_ROWS)
    panels = y_width // PANEL
    for job in _jobs(stage, blocks * panels):
        block, panel = divmod(job, panels)
        first, end = block * rows // blocks, (block + 1) * rows // blocks
        source, target = x + 4 * first * x_width, y + 4 * (first * y_width + panel * PANEL)
        # Jobs are equal, so the threads mostly take them in turn.
        upcoming = panel_address(matrix, (job + thread.team_size) % panels, depth)
        following = panel_address(up, panel, depth) if up else upcoming
        linear(source, x_width, end - first, depth, matrix, panel, following, target, y_width, add)
        if up:
            linear(source, x_width, end - first, depth, up, panel, upcoming, thread.spare, int64(PANEL), add)
            swiglu(target, y_width, thread.spare, end - first)


@compiled
def _attention_blocks(query_starts: Any, group: int) -> Any:
    """Each is a chunk, a first (token, head) pair and a count. Later tokens cost more, so they go first."""
    blocks = np.empty((query_starts[-1] * group // QUERY_ROWS + len(query_starts), 3), np.int64)
    count = 0
    for chunk in range(len(query_starts) - 2, -1, -1):
        start = query_starts[chunk] * group
        for end in range(query_starts[chunk + 1] * group, start, -QUERY_ROWS):
            rows = min(end - start, QUERY_ROWS)
            blocks[count, 0], blocks[count, 1], blocks[count, 2] = chunk, end - rows, rows
            count += 1
    return blocks[:count]


@entry_point
def run_forward(
    model: Model,
    eps: float,
    layers: Any,
    buffers: Buffers,
    cache: Cache,
    token_ids: Any,
    positions: Any,
    slots: Any,
    page_table: Any,
    query_starts: Any,
    sample_rows: Any,
    counters: Any,
    num_threads: int,
) -> None:
    """Every thread calls this with the same arguments. When one returns, the work is done."""
    tokens, hidden, q_width = len(token_ids), model.hidden, model.heads * model.head_dim
    token_jobs, qkv_width = -(-tokens // _TOKENS_A_JOB), q_width + 2 * model.kv_heads * model.head_dim
    every_row, blocks = np.empty(tokens, np.int32), _attention_blocks(query_starts, model.heads // model.kv_heads)
    for token in range(tokens):
        every_row[token] = token
    no, yes = int64(0), int64(1)  # as literals, each would compile its callees again
    longest = page_table.shape[1] * model.block_size
    memory = np.empty(lay_out_scratch(model, longest, no)[1] + 4 * _PRODUCT_ROWS * PANEL + 64, np.uint8)
    scratch, spare = lay_out_scratch(model, longest, (int64(memory.ctypes.data) + 63) // 64 * 64)
    stage, thread, normed = int64(counters.ctypes.data), _Thread(num_threads, spare), buffers.normed

    table = halves(longs(model.embedding)[0])
    for job in _jobs(stage, token_jobs):
        for token in range(job * _TOKENS_A_JOB, min((job + 1) * _TOKENS_A_JOB, tokens)):
            row = floats(buffers.hidden + 4 * token * compiled_padded(hidden))
            start = packed_index(int64(token_ids[token]), no, hidden)
            for column in range(hidden):
                row[column] = from_bfloat16(table[start + column * PANEL])
    stage += _STAGE_BYTES

    for index in range(cache.num_layers):
        layer, keys = layers[index], cache.address + 2 * index * cache.half_layer_bytes
        values, step = keys + cache.half_layer_bytes, _STAGE_BYTES
        _norm(stage, model, buffers, layer[layout.INPUT_NORM], eps, every_row)
        _product(stage + step, thread, normed, tokens, hidden, layer[layout.QKV], no, buffers.qkv, qkv_width, no)
        for job in _jobs(stage + 2 * step, token_jobs):
            for token in range(job * _TOKENS_A_JOB, min((job + 1) * _TOKENS_A_JOB, tokens)):
                gain, position, slot = layer[layout.K_NORM], positions[token], slots[token]
                store_token(model, buffers, scratch, gain, eps, keys, values, token, position, slot)
        for job in _jobs(stage + 3 * step, len(blocks) * model.kv_heads):
            kv_head, block = divmod(job, len(blocks))
            gain, pages, first, rows = (
                layer[layout.Q_NORM],
                page_table[blocks[block, 0]],
                blocks[block, 1],
                blocks[block, 2],
            )
            attend(model, buffers, scratch, gain, eps, keys, values, pages, positions, kv_head, first, rows)
        out, gate, up, down = layer[layout.OUT], layer[layout.GATE], layer[layout.UP], layer[layout.DOWN]
        _product(stage + 4 * step, thread, buffers.attended, tokens, q_width, out, no, buffers.hidden, hidden, yes)
        _norm(stage + 5 * step, model, buffers, layer[layout.POST_NORM], eps, every_row)
        _product(stage + 6 * step, thread, normed, tokens, hidden, gate, up, buffers.gated, model.mlp, no)
        _product(stage + 7 * step, thread, buffers.gated, tokens, model.mlp, down, no, buffers.hidden, hidden, yes)
        stage += _STAGES_A_LAYER * step

    _norm(stage, model, buffers, model.final_norm, eps, sample_rows)
    samples = len(sample_rows)
    _product(stage + _STAGE_BYTES, thread, normed, samples, hidden, model.head, no, buffers.logits, model.vocab, no)
    memory[0] = 0  # only its address was used, so numba would otherwise have freed it long ago
