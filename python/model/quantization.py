"""W8A8: int8 weights with a scale for each output, times int8 activations with a scale for each token.

A few channels of the residual stream are far larger than the rest, and would set each token's scale. So the model is
loaded in a rotated basis, which spreads them out. RMSNorm without its gain commutes with a rotation, so once the gains
are folded into the weights the model computes the same function, with no calibration data and no work at run time.
"""

import math

import torch
from torch.nn.functional import linear

_LARGEST_CODE = 127
_SMALLEST_PEAK = 1e-20  # keeps a row of zeros from dividing by zero
_BLOCK = 64


def rotate(rows: torch.Tensor) -> torch.Tensor:
    """Mix all the columns by an orthogonal matrix that is its own inverse, in float32.

    It is a Hartley transform within blocks and another across them, which costs far less than one of the whole width.
    """
    width = rows.shape[-1]
    block = math.gcd(width, _BLOCK)
    within = rows.float().reshape(-1, block) @ _hartley(block)
    return (_hartley(width // block) @ within.view(-1, width // block, block)).view(rows.shape)


def _hartley(size: int) -> torch.Tensor:
    steps = torch.arange(size, dtype=torch.float64)
    angles = torch.outer(steps, steps) * (math.tau / size)
    return ((angles.cos() + angles.sin()) / math.sqrt(size)).float()


def quantize_rows(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Int8 codes, and the float32 scale of each row."""
    rows = rows.float()
    scales = rows.abs().amax(-1).clamp(min=_SMALLEST_PEAK) / _LARGEST_CODE
    return (rows / scales[:, None]).round().to(torch.int8), scales


def project(x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
    """`x @ weight.T`. With a `scale`, the weight is int8 and `x` is rounded to int8 too."""
    if scale is None:
        return linear(x, weight)
    codes, token_scales = quantize_rows(x)
    # Both types hold the codes exactly, and every device multiplies them; float16 would overflow.
    exact = torch.float32 if x.dtype == torch.float32 else torch.bfloat16
    return (linear(codes.to(exact), weight.to(exact)) * token_scales[:, None] * scale).to(x.dtype)
