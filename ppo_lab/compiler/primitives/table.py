"""The layout of a program's int64 tables, which `program.py` writes and the interpreter reads.

An instruction is a nest of five loops. The interpreter runs the two outer ones, and the kernel the three inner ones.
Every kernel is a C function `status = kernel(instruction, operands, addresses)`. It gets its row of the instructions,
the first of its rows of the operands, and each operand's address. There are at most eight operands, of which the first
is the result. Strides are in bytes. The status is 0, or 1 if an index was out of range.
"""

OUTER_LOOPS, INNER_LOOPS = 2, 3


# An instruction's columns. The five from SIZES on are the loops' lengths. Up to six parameters end the row.
KERNEL, FIRST_OPERAND, OPERAND_COUNT, SKIPPED_IN, SIZES = range(5)
DEPTH, ROWS, COLUMNS = range(SIZES + OUTER_LOOPS, SIZES + OUTER_LOOPS + INNER_LOOPS)
PARAMETERS = COLUMNS + 1
INSTRUCTION_WIDTH = PARAMETERS + 6
# The values of SKIPPED_IN. A sum over blocks starts from zero in a shard's first block, and adds on in the later ones.
NO_BLOCK, FIRST_BLOCK, LATER_BLOCKS = range(3)

# An operand's columns. Its address is bases[BASE] + OFFSET + block * BLOCK_STEP + shard * SHARD_STEP.
BASE, OFFSET, BLOCK_STEP, SHARD_STEP, STRIDES = range(5)
DEPTH_STRIDE, ROW_STRIDE, COLUMN_STRIDE = range(STRIDES + OUTER_LOOPS, STRIDES + OUTER_LOOPS + INNER_LOOPS)
OPERAND_WIDTH = COLUMN_STRIDE + 1

# A segment is a range of instructions that runs once for each block. The last block may be shorter, and so has a range
# of its own.
START, STOP, LAST_START, LAST_STOP, BLOCKS, SHARDS = range(6)
SEGMENT_WIDTH = SHARDS + 1

# A program's header holds the addresses of its tables.
INSTRUCTIONS, OPERANDS, BASES, SEGMENTS, TASKS, SHARD_FUNCTION = range(6)
