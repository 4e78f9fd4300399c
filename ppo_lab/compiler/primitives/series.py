"""The kernels of a `Series`. Each of the calls takes three integers, and returns 0 for the series to go on."""

import math

from ppo_lab.compiler.jit import call, copy_bytes, doubles, floats, integers, kernel

# A call's columns. Its first two arguments grow by their steps from one row of the series to the next.
FUNCTION, FIRST, FIRST_STEP, SECOND, SECOND_STEP, THIRD = range(6)
WIDTH = THIRD + 1
# The table starts with a header of the same width, whose last three entries are written when a call stops the series.
CALLS, STOPPED_ROW, STOPPED_CALL, STATUS = range(4)


@kernel
def run_rows(table: int, start: int, stop: int) -> int:
    """Make all calls for each row in a range. Returns whether one of them stopped the series."""
    header = integers(table)
    for row in range(start, stop):
        for index in range(header[CALLS]):
            each = integers(table + 8 * WIDTH * (1 + index))
            first, second = each[FIRST] + row * each[FIRST_STEP], each[SECOND] + row * each[SECOND_STEP]
            status = call(each[FUNCTION], first, second, each[THIRD])
            if status:
                header[STOPPED_ROW], header[STOPPED_CALL], header[STATUS] = row, index, status
                return 1
    return 0


@kernel
def copy(target: int, source: int, count: int) -> int:
    copy_bytes(target, source, count)
    return 0


@kernel
def exceeds(number: int, limit: int, _: int) -> int:
    """For the addresses of two float32."""
    return int(floats(number)[0] > floats(limit)[0])


@kernel
def is_not_finite(address: int, count: int, itemsize: int) -> int:
    """For float32 or float64. Huge finite numbers can count too."""
    total = 0.0
    for index in range(count):
        total += floats(address)[index] if itemsize == 4 else doubles(address)[index]
    return int(not math.isfinite(total))
