"""The end of a step: the logits of the rows that are sampled, and the greedy token of each."""

from pypto_lib.dsl import BF16, FP32, INT32, Tensor, pypto
from pypto_lib.linear import product
from pypto_lib.lookup import argmax
from pypto_lib.norm import norm_for_matmul
from pypto_lib.program import Program, reads, writes
from pypto_lib.rows import RowTile, row_tiles
from pypto_serving.kernels.shape import KernelShape
from pypto_serving.kernels.tiles import HEAD, MatmulTiles


def build_head(shape: KernelShape, tiles: MatmulTiles = HEAD) -> Program:
    @pypto.frontend.jit()
    def head(
        hidden: reads(FP32, "tokens", shape.hidden),
        sample_rows: reads(INT32, "samples"),
        final_norm: reads(BF16, 1, shape.hidden),
        weight: reads(BF16, shape.vocab, shape.hidden),
        normed: writes(BF16, "samples", shape.hidden),
        logits: writes(FP32, "samples", shape.vocab),
        greedy_ids: writes(INT32, "samples", 1),
    ):
        _normalise_samples(hidden, sample_rows, final_norm, shape.eps, normed)
        _score(tiles, normed, weight, logits, greedy_ids)

    return Program(head)


def _normalise_samples(hidden: Tensor, sample_rows: Tensor, gain: Tensor, eps: float, normed: Tensor) -> None:
    # Row by row, because index_select does not lower correctly from a table with a dynamic number of rows.
    for sample in pypto.loop(sample_rows.shape[0], name="sample", idx_name="sample_index"):
        row = RowTile(sample_rows[sample], 1, 1).read(hidden)
        pypto.assemble(norm_for_matmul(row, gain, eps), [sample, 0], normed)


def _score(tiles: MatmulTiles, normed: Tensor, weight: Tensor, logits: Tensor, greedy_ids: Tensor) -> None:
    for rows in row_tiles(normed.shape[0], tiles.rows, "score", after_barrier=True):
        scores = product(rows.read(normed), weight, tiles.cube)
        rows.write(scores, logits)
        rows.write(argmax(rows.trim(scores)), greedy_ids)
