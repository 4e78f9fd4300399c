"""Places a program's intermediate results in one arena, reusing the memory of those that are no longer needed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ppo_lab.compiler.segments import Segment, sample_end, steps_of
from ppo_lab.compiler.steps import Buffer, Step, TorchCall

_CACHE_LINE = 64


class Place(NamedTuple):
    """Where a buffer lies in the arena."""

    offset: int
    shard_bytes: int = 0
    """If it holds only one block at a time, each shard has a copy of its own, and they lie so far apart."""


def plan(parts: Sequence[Segment | TorchCall]) -> tuple[dict[Buffer, Place], int]:
    """The place of each intermediate buffer, and the arena's size in bytes."""
    users: dict[Buffer, set[int]] = defaultdict(set)
    for index, part in enumerate(parts):
        for buffer in _intermediates(steps_of(part)):
            users[buffer].add(index)
    # A buffer that only one segment uses, sample by sample, needs room for one block in that segment's scratch buffer.
    in_blocks: dict[Buffer, tuple[int, Buffer, int]] = {}
    moments: list[list[Buffer]] = []  # the buffers that are in use together
    for index, part in enumerate(parts):
        steps = steps_of(part)
        if isinstance(part, TorchCall) or not part.splits:
            moments += [_intermediates([step]) for step in steps]
            continue
        sizes = {buffer: size for buffer, size in _block_bytes(part).items() if users[buffer] == {index}}
        offsets, shard_bytes = _pack([[x for x in _intermediates([step]) if x in sizes] for step in steps], sizes)
        scratch = Buffer(part.shards * shard_bytes)
        in_blocks |= {buffer: (offset, scratch, shard_bytes) for buffer, offset in offsets.items()}
        moments.append([scratch, *(buffer for buffer in _intermediates(steps) if buffer not in sizes)])
    offsets, total = _pack(moments, {buffer: buffer.nbytes for moment in moments for buffer in moment})
    places = {buffer: Place(offset) for buffer, offset in offsets.items()}
    return places | {x: Place(offsets[scratch] + at, size) for x, (at, scratch, size) in in_blocks.items()}, total


def _intermediates(steps: Iterable[Step]) -> list[Buffer]:
    return list(dict.fromkeys(each.buffer for step in steps for each in step.accesses() if each.buffer.storage is None))


def _block_bytes(segment: Segment) -> dict[Buffer, int]:
    """The size of one block, for each intermediate buffer in which every sample has a range of bytes of its own."""
    steps: dict[Buffer, set[int]] = defaultdict(set)
    for instruction, loop in segment.splits.items():
        for operand in instruction.operands:
            step = segment.step_of(instruction, operand)
            steps[operand.buffer].add(step if sample_end(instruction, operand, loop, segment.samples) <= step else 0)
    return {
        buffer: max(found) * segment.block_samples
        for buffer, found in steps.items()
        if buffer.storage is None and len(found) == 1 and 0 not in found
    }


def _pack(moments: Sequence[Sequence[Buffer]], sizes: Mapping[Buffer, int]) -> tuple[dict[Buffer, int], int]:
    """Give each buffer an offset from its first moment to its last. Returns those, and the bytes that all need."""
    last = {buffer: index for index, moment in enumerate(moments) for buffer in moment}
    taken: dict[Buffer, tuple[int, int]] = {}
    free: list[tuple[int, int]] = []
    total = 0
    for index, moment in enumerate(moments):
        for buffer in (buffer for buffer in moment if buffer not in taken):
            # An odd number of cache lines keeps large arrays from competing for the same sets of the cache.
            size = (-(-sizes[buffer] // _CACHE_LINE) | 1) * _CACHE_LINE
            # Of the smallest ranges that fit, take the one freed last, which is the likeliest to be in the cache.
            if fitting := [each for each in reversed(free) if size <= each[1] <= 4 * size]:
                taken[buffer] = min(fitting, key=lambda each: each[1])
                free.remove(taken[buffer])
            else:
                taken[buffer], total = (total, size), total + size
        free += [taken[buffer] for buffer in moment if last[buffer] == index]
    return {buffer: offset for buffer, (offset, _) in taken.items()}, total
