"""Read and write the rows of a table by index, and find a row's largest element."""

from pypto_lib.dsl import INT32, Tensor, pypto
from pypto_lib.rows import VECTOR_TILE_ELEMENTS, RowTile, tile_elementwise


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


def argmax(x: Tensor) -> Tensor:
    """The column of each fp32 row's largest element, as int32 [rows, 1].

    Unlike topk, this takes the first of equals, as torch does. A row of NaN gives the last column, so the result is
    always safe as an index.
    """
    height, width = x.shape
    pypto.set_vec_tile_shapes(VECTOR_TILE_ELEMENTS)
    columns = pypto.reshape(pypto.arange(0.0, float(width), 1.0), [1, width])
    tile_elementwise(height)
    is_largest = pypto.ge(x - pypto.amax(x, -1, keepdim=True), 0.0)
    return pypto.cast(pypto.amin(pypto.where(is_largest, columns, width - 1.0), -1, keepdim=True), INT32)
