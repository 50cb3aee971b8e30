"""The softmax-weighted sum of values, built one block of keys at a time."""

from dataclasses import dataclass

from pypto_lib.dsl import BF16, FP32, Tensor, pypto
from pypto_lib.rows import RowTile, tile_whole_rows

HIDDEN_SCORE = -1e30  # finite, so that a row with no visible key in a block gives zeros and not NaN


@dataclass(frozen=True)
class BlockSoftmax:
    """One block's softmax against its own peak. It waits for no other block, so all can run at once."""

    weights: Tensor  # bf16 [rows, keys], not normalised
    peak: Tensor
    total: Tensor

    @classmethod
    def of(cls, scores: Tensor) -> "BlockSoftmax":
        peak = pypto.amax(scores, -1, keepdim=True)
        weights = pypto.exp(scores - peak)
        return cls(pypto.cast(weights, BF16), peak, pypto.sum(weights, -1, keepdim=True))


class OnlineSoftmax:
    """Only one loop may touch this. A second loop that read it would race with the next outer iteration."""

    def __init__(self, rows: RowTile, head_dim: int) -> None:
        self._rows = rows
        self._weighted = pypto.tensor([rows.size, head_dim], FP32, "weighted")
        self._total = pypto.tensor([rows.size, 1], FP32, "total")
        self._peak = pypto.tensor([rows.size, 1], FP32, "peak")

    def add(self, block: BlockSoftmax, weighted: Tensor, *, first: bool, last: bool) -> Tensor | None:
        """Merge in a block, whose weights times its values are `weighted`. The last one gives the bf16 result."""
        trim, peak, total = self._rows.trim, block.peak, block.total
        tile_whole_rows(*weighted.shape)
        if not first:
            old_peak = trim(self._peak)
            peak = pypto.maximum(block.peak, old_peak)
            old_share, share = pypto.exp(old_peak - peak), pypto.exp(block.peak - peak)
            weighted = trim(self._weighted) * old_share + weighted * share
            total = trim(self._total) * old_share + total * share
        if last:
            return pypto.cast(weighted / total, BF16)
        self._weighted[:], self._total[:], self._peak[:] = weighted, total, peak
        return None
