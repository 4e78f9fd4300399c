"""Races contenders in short turns, each in a process of its own that waits while another trains.

A shared machine's speed can drift by a third within a minute, but little between two neighbouring turns. So the result
is the median of the turns' ratios, not the ratio of two whole runs.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import IO, Any, NamedTuple

from benchmarks.common import ROOT, child_environment

_CLOSING_SECONDS = 30


class Contender(NamedTuple):
    request: dict[str, Any]
    """The keywords of `benchmarks.speed.side.train`."""
    source: Path = ROOT
    """The folder that holds its `ppo_lab` and `variants`."""
    python: str = sys.executable


@dataclass(frozen=True)
class Schedule:
    turns: int = 15
    turn_seconds: float = 0.5
    """A turn is as many whole iterations as it takes to reach this time, and at least one."""
    budget_seconds: float = 20
    """Once all sides together have trained this long, and have had `min_turns`, no further turn starts."""
    min_turns: int = 3


@dataclass(frozen=True)
class Result:
    rates: list[float]
    """Steps per second in each turn."""
    first_update_s: float
    """From the start of the process."""
    peak_mib: float
    """With the worker processes."""
    engines: dict[str, str]
    """By stage. SB3 has none."""
    files: list[str]
    """Of the modules of `ppo_lab` and the variants that were loaded."""
    shares: dict[str, float] = field(default_factory=dict)
    """The part of its turns that went to the "values", the "update" and, in batched MuJoCo, the "physics"."""


def race(first: Contender, second: Contender, schedule: Schedule) -> tuple[Result, Result]:
    """Raises RuntimeError if a side fails, or has loaded another source's code."""
    with ExitStack() as stack:
        # The second starts once the first is waiting, so that neither slows the other's start.
        sides = [Side(contender, stack) for contender in (first, second)]
        rates = take_turns([side.take_turn for side in sides], schedule)
        return sides[0].finish(rates[0]), sides[1].finish(rates[1])


def take_turns(
    sides: Sequence[Callable[[float], float]], schedule: Schedule, clock: Callable[[], float] = time.monotonic
) -> list[list[float]]:
    """Each side's rate in each turn. A side takes the turn's seconds. They alternate in going first."""
    rates: list[list[float]] = [[] for _ in sides]
    order, deadline = list(zip(sides, rates, strict=True)), clock() + schedule.budget_seconds
    for turn in range(schedule.turns):
        if turn >= schedule.min_turns and clock() >= deadline:
            break
        for side, own_rates in order:
            own_rates.append(side(schedule.turn_seconds))
        order.reverse()
    return rates


def warm(contenders: Iterable[Contender]) -> None:
    """Fill the caches of kernels and of bytecode, with one process for each source."""
    by_source: dict[Path, list[dict[str, Any]]] = {}
    for request, source, _ in contenders:
        if request["contender"] == "ours":
            by_source.setdefault(source, []).append(request)
    for source, requests in by_source.items():
        with _process(Contender({"warm": requests}, source), subprocess.DEVNULL) as process:
            process.wait()


def median_ratio(rates: Sequence[float], baseline: Sequence[float]) -> float:
    return median(rate / other for rate, other in zip(rates, baseline, strict=True))


def ratio_text(rates: Sequence[float], baseline: Sequence[float]) -> str:
    """The median and the range of the ratios of the rates, turn by turn."""
    ratios = [rate / other for rate, other in zip(rates, baseline, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def engines_text(engines: dict[str, str]) -> str:
    """One name if every stage has the same engine, or else one for each stage."""
    names = list(engines.values())
    return " / ".join(f"`{name}`" for name in (names if len(set(names)) > 1 else names[:1]))


def foreign_files(files: Iterable[str], source: Path) -> list[str]:
    """The files that belong neither to `source` nor to the benchmarks.

    An editable install supplies the checkout's module wherever an earlier commit lacks one, without any error.
    """
    own = [folder.resolve() for folder in (source / "ppo_lab", source / "variants", ROOT / "benchmarks")]
    return [file for file in files if not any(map(Path(file).resolve().is_relative_to, own))]


class Side:
    """A contender's process, which has done its first update. It ends with `stack`."""

    def __init__(self, contender: Contender, stack: ExitStack) -> None:
        self._source = contender.source
        self._errors = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        start = time.perf_counter()
        self._process = stack.enter_context(_process(contender, self._errors))
        self._read()
        self._first_update_s = time.perf_counter() - start

    def take_turn(self, seconds: float) -> float:
        with suppress(BrokenPipeError):  # `_read` says why the process ended
            self._process.stdin.write(f"{seconds}\n".encode())
        return self._read()["rate"]

    def finish(self, rates: list[float]) -> Result:
        self._process.stdin.close()
        result = Result(rates, self._first_update_s, **self._read())
        if foreign := foreign_files(result.files, self._source):
            raise RuntimeError(f"The side that should run the code in {self._source} loaded {foreign[0]}")
        return result

    def _read(self) -> dict[str, Any]:
        if line := self._process.stdout.readline():
            return json.loads(line)
        status = self._process.wait()
        self._errors.seek(0)
        raise RuntimeError(f"The side in {self._source} exited with status {status}:\n{self._errors.read()[-3000:]}")


@contextmanager
def _process(contender: Contender, errors: IO[str] | int) -> Iterator[subprocess.Popen[bytes]]:
    """The process works in the source, since a file in ./variants hides the built-in variant of the same name."""
    request, source, python = contender
    env = child_environment() | {"PYTHONPATH": os.pathsep.join(map(str, (source, ROOT)))}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # or an unpacked commit would compile its modules at every start
    command = [python, "-m", "benchmarks.speed.side", json.dumps(request)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors, "bufsize": 0}
    with subprocess.Popen(command, cwd=source, env=env, **pipes) as process:
        try:
            yield process
        finally:
            process.stdin.close()  # a waiting side then closes its environments, and exits
            with suppress(subprocess.TimeoutExpired):
                process.wait(_CLOSING_SECONDS)
            process.kill()
