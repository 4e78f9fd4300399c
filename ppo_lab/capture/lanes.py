"""Spreads a function's operators over a few lanes, so that a GPU can run the independent ones side by side.

A small network's kernel fills little of a GPU, and takes a microsecond or two however little it does. The actor and the
critic do not depend on each other, nor does a weight's gradient on the layers below. So the longest chain in a
minibatch has about a third of its operators. Each lane becomes a stream in `cuda.py`.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppo_lab.compiler.dispatch import storage_of, tensors_in, written_by

_GENERATOR = "the random generators"


class Access(NamedTuple):
    """The storages that an operator reads, and those that it changes."""

    reads: Collection[Hashable]
    writes: Collection[Hashable]


class Place(NamedTuple):
    """Where an operator runs. Operators are numbered from 0, in the order in which they were placed."""

    lane: int
    waits_for: list[int]
    """Operators of other lanes, which must end before it starts."""


class _Placed(NamedTuple):
    lane: int
    ended: list[int]
    """For each lane, the latest operator that is sure to have ended when this one has, or -1."""
    depth: int
    """The length of the longest chain that ends with it."""


class Lanes:
    """Places operators so that any two of them keep their order if one writes what the other uses."""

    def __init__(self, count: int) -> None:
        self.latest = [-1] * count
        """The last operator of each lane, or -1."""
        self._placed: list[_Placed] = []
        self._writer: dict[Hashable, int] = {}
        self._readers: dict[Hashable, list[int]] = defaultdict(list)

    def place(self, access: Access) -> Place:
        needed = {self._writer[each] for each in (*access.reads, *access.writes) if each in self._writer}
        needed.update(reader for each in access.writes for reader in self._readers[each])
        lane = self._lane_after(needed)
        before = [self.latest[lane]] if self.latest[lane] >= 0 else []
        waits_for: list[int] = []
        for other in sorted(needed, reverse=True):
            if other > self._ended_with(before + waits_for)[self._placed[other].lane]:
                waits_for.append(other)
        ended = self._ended_with(before + waits_for)
        ended[lane] = self.latest[lane] = number = len(self._placed)
        self._placed.append(_Placed(lane, ended, 1 + max(map(self._depth, before + waits_for), default=0)))
        for each in access.reads:
            self._readers[each].append(number)
        self.note_written(access.writes)
        return Place(lane, waits_for)

    def note_written(self, storages: Iterable[Hashable]) -> None:
        """Note that the latest operator has written these, such as its results."""
        for each in storages:
            self._writer[each], self._readers[each] = len(self._placed) - 1, []

    def _lane_after(self, needed: Collection[int]) -> int:
        """A lane that is free once the needed operators have ended, or else the one that should be free soonest."""
        ended = self._ended_with(needed)
        free = [latest for latest, known in zip(self.latest, ended, strict=True) if latest == known]
        return self.latest.index(max(free) if free else min(self.latest, key=self._depth))

    def _ended_with(self, operators: Iterable[int]) -> list[int]:
        rows = [[-1] * len(self.latest), *(self._placed[each].ended for each in operators)]
        return list(map(max, zip(*rows, strict=True)))

    def _depth(self, operator: int) -> int:
        return self._placed[operator].depth


def access_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Access:
    """Random draws keep their order, since cuDNN's dropout changes a state that its schema does not name."""
    draws = [_GENERATOR] if torch.Tag.nondeterministic_seeded in op.tags else []
    reads, writes = tensors_in((args, kwargs)), written_by(op, args, kwargs)
    return Access(set(map(storage_of, reads)), {*map(storage_of, writes), *draws})


def launches_nothing(op: Any) -> bool:
    """True of views. But in inference mode, `reshape` and `to` arrive whole: they are called views, and may copy."""
    is_whole = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return (op.is_view and not is_whole) or op is torch.ops.aten._unsafe_view.default


def storages_overlap(tensors: Iterable[Tensor]) -> bool:
    """For tensors with distinct storages. Those that came through DLPack can still share memory."""
    storages = map(Tensor.untyped_storage, tensors)
    spans = sorted((each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages)
    return any(start < end for (_, end), (start, _) in pairwise(spans))
