"""Products of small float32 matrices: out = start + a @ b. BLAS would spend much of its time rearranging them.

The operands are out, a, b and start. The loops are DEPTH, which is summed over, and the ROWS and COLUMNS of the result.
"""

import operator

from ppo_lab.compiler.primitives.table import COLUMN_STRIDE, COLUMNS, DEPTH, DEPTH_STRIDE, ROW_STRIDE, ROWS
from ppo_lab.compiler.primitives.vectors import HAS_AVX512, LANES, Kernel, Value, Variable, where

# A tile of the result stays in registers while it is summed. It is up to this many vectors wide.
_TILE_VECTORS = 4 if HAS_AVX512 else 3
_DOTS_AT_ONCE = 4


def by_tiles(kernel: Kernel) -> None:
    """For a `b`, an `out` and a `start` whose columns are contiguous. `a` may have any strides."""
    columns, width = kernel.size(COLUMNS), _TILE_VECTORS * LANES
    with kernel.loop(columns, width) as first:
        left = columns - first
        with kernel.when(left >= width):
            _column_of_tiles(kernel, first, [None] * _TILE_VECTORS)
        for vectors in range(1, _TILE_VECTORS + 1):
            whole = (vectors - 1) * LANES
            with kernel.when((left > whole) & (left <= min(whole + LANES, width - 1))):
                _column_of_tiles(kernel, first, [*[None] * (vectors - 1), kernel.first_lanes(left - whole)])


def _column_of_tiles(kernel: Kernel, first_column: Value, masks: list[Value | None]) -> None:
    """Compute every row of `len(masks)` vectors of columns."""
    (out, a, b, start), rows, depth = kernel.addresses(4), kernel.size(ROWS), kernel.size(DEPTH)
    out_row, a_row, _, start_row = kernel.strides(ROW_STRIDE, 4)
    _, a_depth, b_depth = kernel.strides(DEPTH_STRIDE, 3)
    vectors = [(4 * (first_column + index * LANES), mask) for index, mask in enumerate(masks)]
    height = 8 if len(masks) == 1 else 4 if HAS_AVX512 or len(masks) > 2 else 6
    with kernel.loop(rows, height) as first_row:
        # A tile that reaches past the end computes the last row several times.
        tile_rows = [where(first_row + index < rows, first_row + index, rows - 1) for index in range(height)]
        sums = [
            [
                Variable(kernel.load(start + row * start_row + offset, "float32", LANES, mask))
                for offset, mask in vectors
            ]
            for row in tile_rows
        ]
        with kernel.loop(depth) as k:
            of_b = [kernel.load(b + k * b_depth + offset, "float32", LANES, mask) for offset, mask in vectors]
            for row, totals in zip(tile_rows, sums, strict=True):
                of_a = kernel.load(a + row * a_row + k * a_depth, "float32").splat(LANES)
                for total, vector in zip(totals, of_b, strict=True):
                    total.set(of_a.times_plus(vector, total.get()))
        for row, totals in zip(tile_rows, sums, strict=True):
            for total, (offset, mask) in zip(totals, vectors, strict=True):
                kernel.store(out + row * out_row + offset, total.get(), mask)


def by_dots(kernel: Kernel) -> None:
    """For an `a` and a `b` that are contiguous along the depth, as a linear layer's inputs and weights are.

    It suits a result with few rows, for which a transposed copy of `b` would not pay.
    """
    starts, columns, depth = kernel.addresses(4), kernel.size(COLUMNS), kernel.size(DEPTH)
    row_strides, (out_column, _, b_column, start_column) = (
        kernel.strides(each, 4) for each in (ROW_STRIDE, COLUMN_STRIDE)
    )
    whole = depth & -LANES
    with kernel.loop(columns, _DOTS_AT_ONCE) as first, kernel.loop(kernel.size(ROWS)) as row:
        out, a, b, start = (each + row * stride for each, stride in zip(starts, row_strides, strict=True))
        picked = [where(first + index < columns, first + index, columns - 1) for index in range(_DOTS_AT_ONCE)]
        sums = [Variable(kernel.constant(0, "float32", LANES)) for _ in picked]

        def add_products(k: Value, mask: Value | None) -> None:
            of_a = kernel.load(a + 4 * k, "float32", LANES, mask)
            for total, column in zip(sums, picked, strict=True):
                of_b = kernel.load(b + column * b_column + 4 * k, "float32", LANES, mask)
                total.set(of_a.times_plus(of_b, total.get()))

        with kernel.loop(whole, LANES) as k:
            add_products(k, None)
        with kernel.when(whole < depth):
            add_products(whole, kernel.first_lanes(depth - whole))
        begun = [kernel.load(start + column * start_column, "float32") for column in picked]
        for total, value, column in zip(sums, begun, picked, strict=True):
            kernel.store(out + column * out_column, value + total.get().folded(operator.add))
