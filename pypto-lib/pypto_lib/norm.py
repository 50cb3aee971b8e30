"""RMSNorm."""

from pypto_lib.dsl import BF16, FP32, Tensor, pypto
from pypto_lib.rows import tile_whole_rows


def rms_norm(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    """Normalise the last axis of fp32 `x` under the caller's vector tile. `gain` is bf16, of the same rank."""
    mean_square = pypto.sum(x * x, -1, keepdim=True) * (1.0 / x.shape[-1])
    normed = x / pypto.sqrt(mean_square + eps)
    return normed if gain is None else normed * pypto.cast(gain, FP32)


def norm_for_matmul(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Normalise fp32 rows and round them to bf16."""
    tile_whole_rows(*x.shape)
    return pypto.cast(rms_norm(x, gain, eps), BF16)
