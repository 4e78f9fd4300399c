"""The primitive kernels that gain nothing from hand-placed vectors, in plain Numba. `table.py` has their arguments."""

import math

import numpy as np
from numba import carray

from ppo_lab.compiler.jit import copy_bytes, doubles, floats, integers, kernel
from ppo_lab.compiler.primitives.blas import PLAIN, TRANSPOSED, sgemm
from ppo_lab.compiler.primitives.table import (
    COLUMN_STRIDE,
    COLUMNS,
    DEPTH,
    DEPTH_STRIDE,
    OPERAND_WIDTH,
    PARAMETERS,
    ROW_STRIDE,
    ROWS,
)

# The parameters of `indexed_copy`. An index must lie in range(LOWEST, LIMIT), and a negative one counts from the end.
LOWEST, LIMIT, TARGET_STRIDE, SOURCE_STRIDE, ITEM_BYTES, ADDS = range(PARAMETERS, PARAMETERS + 6)

f32 = np.float32


@kernel
def _strides(operands: int, column: int) -> tuple[int, int, int]:
    """One column of the first three operands."""
    table = integers(operands)
    return table[column], table[OPERAND_WIDTH + column], table[2 * OPERAND_WIDTH + column]


@kernel
def indexed_copy(instruction: int, operands: int, addresses: int) -> int:
    """A gather or a scatter: copy or add from a source to a target, either of which is also moved by an int64 index."""
    given, at = integers(instruction), integers(addresses)
    by_row, by_column = _strides(operands, ROW_STRIDE), _strides(operands, COLUMN_STRIDE)
    rows, columns, size, adds = given[ROWS], given[COLUMNS], given[ITEM_BYTES], given[ADDS]
    lowest, limit, target_stride, source_stride = (
        given[LOWEST],
        given[LIMIT],
        given[TARGET_STRIDE],
        given[SOURCE_STRIDE],
    )
    if by_column[0] == size and by_column[1] == size and by_column[2] == 0:  # one index moves a whole row
        size, columns = size * columns, 1
    for row in range(rows):
        for column in range(columns):
            index = integers(at[2] + row * by_row[2] + column * by_column[2])[0]
            if not lowest <= index < limit:
                return 1
            index += limit if index < 0 else 0
            target = at[0] + row * by_row[0] + column * by_column[0] + index * target_stride
            source = at[1] + row * by_row[1] + column * by_column[1] + index * source_stride
            if adds:
                for item in range(size // 4):
                    floats(target)[item] += floats(source)[item]
            elif size == 4:
                copy_bytes(target, source, 4)  # a constant size becomes a single move
            else:
                copy_bytes(target, source, size)
    return 0


@kernel
def argmax(instruction: int, operands: int, addresses: int) -> int:
    """The index of the first largest float32 in each row, or of its first NaN."""
    given, table, at = integers(instruction), integers(operands), integers(addresses)
    for row in range(given[ROWS]):
        source = at[1] + row * table[OPERAND_WIDTH + ROW_STRIDE]
        best, largest = 0, floats(source)[0]
        for column in range(1, given[COLUMNS]):
            value = floats(source + column * table[OPERAND_WIDTH + COLUMN_STRIDE])[0]
            wins = (largest == largest) & (not value <= largest)
            best, largest = column if wins else best, value if wins else largest
        integers(at[0] + row * table[ROW_STRIDE])[0] = best
    return 0


@kernel
def blas_product(instruction: int, operands: int, addresses: int) -> int:
    """As `products.by_tiles`, for large matrices. `a` and `b` must each be contiguous along one axis."""
    given, at = integers(instruction), integers(addresses)
    depth, rows, columns = given[DEPTH], given[ROWS], given[COLUMNS]
    out_row, a_row, _ = _strides(operands, ROW_STRIDE)
    _, a_depth, b_depth = _strides(operands, DEPTH_STRIDE)
    b_column, start_row = _strides(operands, COLUMN_STRIDE)[2], integers(operands)[3 * OPERAND_WIDTH + ROW_STRIDE]
    if at[3] != at[0]:
        for row in range(rows):
            copy_bytes(at[0] + row * out_row, at[3] + row * start_row, 4 * columns)
    # BLAS is column-major, so it computes the transpose of the result, from the transposes of b and a.
    op_a, lda = (PLAIN, a_row // 4) if a_depth == 4 else (TRANSPOSED, a_depth // 4)
    op_b, ldb = (PLAIN, b_depth // 4) if b_column == 4 else (TRANSPOSED, b_column // 4)
    sgemm(op_b, op_a, columns, rows, depth, at[2], ldb, at[1], lda, 1.0, at[0], out_row // 4)
    return 0


@kernel
def adam_step(instruction: int, operands: int, addresses: int) -> int:
    """The operands are the weights, both moments, the gradient, the step's number, the learning rate and settings.

    The settings are both betas, epsilon, and the coupled and the decoupled weight decay.
    """
    at, size = integers(addresses), integers(instruction)[COLUMNS]
    weights, grads = carray(floats(at[0]), size), carray(floats(at[3]), size)
    means, squares = carray(floats(at[1]), size), carray(floats(at[2]), size)
    count, rate, settings = np.float64(floats(at[4])[0]), floats(at[5])[0], doubles(at[6])
    beta1, beta2 = settings[0], settings[1]
    eps, coupled, kept = f32(settings[2]), f32(settings[3]), f32(1 - rate * settings[4])
    stride, unbias = f32(rate / (1 - beta1**count)), f32(1 / math.sqrt(1 - beta2**count))
    new1, old2, new2 = f32(1 - beta1), f32(beta2), f32(1 - beta2)
    for i in range(size):
        grad = grads[i] + coupled * weights[i] if coupled else grads[i]  # a weight that masks a logit is -inf
        mean = means[i] + new1 * (grad - means[i])
        square = old2 * squares[i] + new2 * grad * grad
        means[i], squares[i] = mean, square
        weights[i] = kept * weights[i] - stride * mean / (math.sqrt(square) * unbias + eps)
    return 0
