"""Read and write the rows of a table by index, and find a row's largest elements."""

from pypto_lib.dsl import FP32, INT32, Tensor, pypto
from pypto_lib.rows import VECTOR_TILE_ELEMENTS, RowTile, tile_whole_rows

_SORT_COLUMNS = 4096  # a sort's tile must stay under 22 KB


def take_rows(table: Tensor, indices: Tensor, rows: RowTile) -> Tensor:
    """`table[indices[rows]]`, for a table of static shape and int32 `indices` of one axis."""
    # When a gather's rows are split, lowering gives every piece the valid rows of the whole.
    pypto.set_vec_tile_shapes(rows.size, VECTOR_TILE_ELEMENTS // rows.size)
    wanted = pypto.view(indices, [rows.size], [rows.start], valid_shape=[rows.valid])
    return pypto.index_select(table, 0, wanted)


def put_rows(table: Tensor, indices: Tensor, values: Tensor, rows: RowTile) -> None:
    """`table[indices[rows]] = values` in place, for int32 `indices` of one column."""
    pypto.set_vec_tile_shapes(1, table.shape[1])
    table.move(pypto.scatter_update(table, -2, rows.read(indices), values))


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each fp32 row's `k` largest elements, largest first, and their int32 columns."""
    pypto.set_vec_tile_shapes(1, _SORT_COLUMNS)
    values, columns = pypto.topk(x, k, -1)
    return values, columns


def first_of_largest(values: Tensor, columns: Tensor, width: int) -> Tensor:
    """From `top_k`'s result, the lowest column that holds the largest value, as int32 [rows, 1].

    A row of NaN gives the last column, so the result is always safe as an index.
    """
    tile_whole_rows(*values.shape)
    is_largest = pypto.ge(values - pypto.amax(values, -1, keepdim=True), 0.0)
    candidates = pypto.where(is_largest, pypto.cast(columns, FP32), width - 1.0)
    return pypto.cast(pypto.amin(candidates, -1, keepdim=True), INT32)
