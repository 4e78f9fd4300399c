"""Replays programs many times in one call, each time on the next row of some arrays."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from ppo_lab.compiler.jit import address_of
from ppo_lab.compiler.noise import Noise
from ppo_lab.compiler.primitives import interpreter
from ppo_lab.compiler.primitives import series as kernels
from ppo_lab.compiler.program import Program, run_in_place


class Call(NamedTuple):
    """One call of a kernel for each row."""

    columns: tuple[int, ...]
    """As `primitives/series.py` lists them."""
    arrays: tuple[np.ndarray, ...] = ()
    """What those point into."""
    program: Program | None = None


def load(target: np.ndarray, rows: np.ndarray) -> Call:
    """Copy the row into one of a program's inputs."""
    _require_alike(target, rows)
    addresses = target.ctypes.data, 0, rows.ctypes.data, rows.strides[0]
    return Call((address_of(kernels.copy), *addresses, target.nbytes), (target, rows))


def keep(rows: np.ndarray, source: np.ndarray) -> Call:
    """Copy one of a program's outputs into the row."""
    _require_alike(source, rows)
    addresses = rows.ctypes.data, rows.strides[0], source.ctypes.data, 0
    return Call((address_of(kernels.copy), *addresses, source.nbytes), (source, rows))


def stop_above(number: np.ndarray, limit: float) -> Call:
    """`number` holds one float32."""
    most = np.array([limit], np.float32)
    return Call((address_of(kernels.exceeds), number.ctypes.data, 0, most.ctypes.data, 0, 0), (number, most))


def stop_unless_finite(values: np.ndarray) -> Call:
    return Call((address_of(kernels.is_not_finite), values.ctypes.data, 0, values.size, 0, values.itemsize), (values,))


class Series:
    """Makes some calls in turn, for each of `rows` rows. The programs must be `repeatable`.

    With `draws_ahead`, a `run` from row 0 first draws the random numbers of all rows. They are those that single
    replays would draw, if nothing else draws in between. Without it, `run` must take one row at a time.
    """

    completed = 0
    """After `run` has raised, the number of the row that failed."""

    def __init__(self, parts: Sequence[Call | Program], rows: int, draws_ahead: bool = True) -> None:
        self._programs = programs = [part for part in parts if isinstance(part, Program)]
        draws = [draw for program in programs for draw in program.draws]
        self._draws = [] if draws_ahead else [draw.into(draw.target) for draw in draws]
        self._noise = Noise(draws if draws_ahead else [], rows)
        self._calls = [load(x.target.numpy(), noise.numpy()) for x, noise in zip(draws, self._noise.rows, strict=False)]
        self._calls += [_replay(part) if isinstance(part, Program) else part for part in parts]
        header = [len(self._calls)] + [0] * (kernels.WIDTH - 1)
        self._table = np.fromiter(chain(header, *(call.columns for call in self._calls)), np.int64)
        self._address, self._rows = self._table.ctypes.data, rows
        self._threads, self._shards = programs[0].threads, max(program.shards for program in programs)

    def run(self, start: int, stop: int) -> int | None:
        """Returns the row at which a `stop_` call ended the series, if one did. The calls after it were not made."""
        assert stop <= self._rows
        if start == 0:
            self._noise.draw()
        for draw in self._draws:
            draw()
        if self._shards == 1:
            stopped = run_in_place(self._programs, kernels.run_rows, self._address, start, stop)
        else:
            with self._threads.kept_awake(self._shards):
                stopped = run_in_place(self._programs, kernels.run_rows, self._address, start, stop)
        if not stopped:
            return None
        self.completed, index, status = self._table[kernels.STOPPED_ROW : kernels.STATUS + 1].tolist()
        if (program := self._calls[index].program) is not None:
            raise program.error_for(status)
        return self.completed


def _replay(program: Program) -> Call:
    return Call((address_of(interpreter.run_segments), program.header, 0, 0, 0, program.segments), program=program)


def _require_alike(single: np.ndarray, rows: np.ndarray) -> None:
    """The kernel copies bytes."""
    assert (single.dtype, single.size) == (rows.dtype, rows.size // len(rows))
    assert single.flags.c_contiguous
    assert rows.flags.c_contiguous
