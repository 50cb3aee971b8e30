"""Products with weight matrices."""

from dataclasses import dataclass

from pypto_lib.dsl import BF16, FP32, Tensor, pypto
from pypto_lib.rows import RowTile, tile_elementwise


@dataclass(frozen=True)
class CubeTile:
    """A matmul's tile along each axis, as its sizes in the L0 and L1 buffers."""

    m: tuple[int, int]
    k: tuple[int, int]
    n: tuple[int, int]

    def apply(self) -> None:
        pypto.set_cube_tile_shapes(list(self.m), list(self.k), list(self.n))


def product(x: Tensor, weight: Tensor, tile: CubeTile) -> Tensor:
    """`x @ weight.T` in fp32, from bf16 operands, ready to be written out."""
    tile.apply()
    return pypto.matmul(x, weight, FP32, b_trans=True)


def linear(x: Tensor, weight: Tensor, rows: RowTile, tile: CubeTile) -> Tensor:
    """The product, ready for vector operations. Writing this view out would be one untiled copy."""
    return rows.trim(product(x, weight, tile))


def gated_mlp(x: Tensor, gate_up: Tensor, down: Tensor, rows: RowTile, tile: CubeTile) -> Tensor:
    """The SiLU-gated MLP in fp32. `gate_up` holds the gate's rows and then the up projection's."""
    width = down.shape[1]
    both = linear(x, gate_up, rows, tile)
    tile_elementwise(rows.size)
    gate, up = rows.columns(both, 0, width), rows.columns(both, width, width)
    # pypto.sigmoid fails in the interpreter on a partly filled tile.
    gated = gate * up / (pypto.exp(gate * -1.0) + 1.0)
    return linear(pypto.cast(gated, BF16), down, rows, tile)
