"""W8A8: int8 weights with a scale for each output, times int8 activations with a scale for each token."""

import torch
from torch.nn.functional import linear

_LARGEST_CODE = 127
_SMALLEST_PEAK = 1e-20  # keeps a row of zeros from dividing by zero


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
