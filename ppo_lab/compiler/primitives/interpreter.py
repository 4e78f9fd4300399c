"""Runs the tables of a program, which `table.py` describes."""

from numba import carray

from ppo_lab.compiler import threads
from ppo_lab.compiler.jit import call, integers, kernel, stack_words
from ppo_lab.compiler.primitives import table as t


@kernel
def run_shard(header: int, segment_index: int, shard: int) -> int:
    """Run a segment on each of one shard's blocks. Returns 0, or 1 + the index of the instruction that failed."""
    tables, scratch = integers(header), stack_words()
    bases, addresses = integers(tables[t.BASES]), integers(scratch)
    segment = integers(tables[t.SEGMENTS] + 8 * t.SEGMENT_WIDTH * segment_index)
    blocks, shards = segment[t.BLOCKS], segment[t.SHARDS]
    first = blocks * shard // shards
    for block in range(first, blocks * (shard + 1) // shards):
        is_last, this = block == blocks - 1, t.FIRST_BLOCK if block == first else t.LATER_BLOCKS
        for index in range(segment[t.LAST_START if is_last else t.START], segment[t.LAST_STOP if is_last else t.STOP]):
            at = tables[t.INSTRUCTIONS] + 8 * t.INSTRUCTION_WIDTH * index
            instruction = integers(at)
            if instruction[t.SKIPPED_IN] == this:
                continue
            operands = tables[t.OPERANDS] + 8 * t.OPERAND_WIDTH * instruction[t.FIRST_OPERAND]
            for outer in range(instruction[t.SIZES]):
                for inner in range(instruction[t.SIZES + 1]):
                    which = 0
                    while which < instruction[t.OPERAND_COUNT]:
                        operand = integers(operands + 8 * t.OPERAND_WIDTH * which)
                        start = bases[operand[t.BASE]] + operand[t.OFFSET]
                        start += block * operand[t.BLOCK_STEP] + shard * operand[t.SHARD_STEP]
                        addresses[which] = start + outer * operand[t.STRIDES] + inner * operand[t.STRIDES + 1]
                        which += 1
                    if call(instruction[t.KERNEL], at, operands, scratch):
                        return 1 + index
    return 0


@kernel
def run_segments(header: int, start: int, stop: int) -> int:
    """Run a range of segments, each shard as a task for any thread. Returns the first status that is not 0."""
    tables = integers(header)
    tasks = carray(integers(tables[t.TASKS]), (threads.MAX_SHARDS, threads.TASK_WIDTH))
    for index in range(start, stop):
        shards = integers(tables[t.SEGMENTS] + 8 * t.SEGMENT_WIDTH * index)[t.SHARDS]
        if shards == 1:
            status = call(tables[t.SHARD_FUNCTION], header, index, 0)
        else:
            for shard in range(shards):
                threads.post(tasks[shard], tables[t.SHARD_FUNCTION], header, index, shard)
            status = threads.finish_tasks(tasks, shards)
        if status:
            return status
    return 0
