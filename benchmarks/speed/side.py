"""One side of a race: a process that trains in one long `learn`, and waits between iterations for its turn.

It may have an earlier commit's `ppo_lab` on its path, so it uses the public API only. It writes a line of JSON after
its first update. Then, for each number of seconds that it reads, it trains at least that long and writes its rate. At
the end of its input it writes its peak memory, its engines and the files of the code that it ran.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from benchmarks.common import children_mib, peak_mib
from benchmarks.measure import algorithm_for, build, env_for
from benchmarks.workloads import WORKLOADS

_ENDLESS_STEPS = 10**12


class _Finished(Exception):
    """Ends `learn`."""


def train(
    after_update: Callable[[Any], None],
    contender: str,
    workload: str,
    threads: int,
    backend: str | None = None,
    settings: dict[str, Any] | None = None,
    resize: dict[str, Any] | None = None,
) -> None:
    """Train until `after_update` raises `_Finished`. A subclass calls it, since a callback would slow every step."""
    import torch

    torch.set_num_threads(threads)
    work = replace(WORKLOADS[workload], **resize or {})

    class Pausing(algorithm_for(contender, work)):
        def train(self) -> None:
            super().train()
            after_update(self)

    with closing(env_for(work, backend)) as env, suppress(_Finished):
        build(Pausing, env, work, settings or {}).learn(_ENDLESS_STEPS)


class Turns:
    """Called after each update. Once the turn's time is up, it reports the rate and waits for the next turn."""

    def __init__(self, reply: Callable[[dict[str, Any]], None]) -> None:
        self._reply = reply
        self._start_step, self._start, self._seconds = 0, time.perf_counter(), 0.0

    def __call__(self, model: Any) -> None:
        elapsed = time.perf_counter() - self._start
        if elapsed < self._seconds:
            return
        self._reply({"rate": (model.num_timesteps - self._start_step) / elapsed})
        if not (line := sys.stdin.readline()):
            peak = peak_mib() + children_mib()
            self._reply({"peak_mib": peak, "engines": getattr(model, "engines", {}), "files": loaded_files()})
            raise _Finished
        self._start_step, self._start, self._seconds = model.num_timesteps, time.perf_counter(), float(line)


def loaded_files() -> list[str]:
    """The file of every module of `ppo_lab`, and of every variant, that this process has loaded."""
    names = {name for name in sys.modules if name.partition(".")[0] == "ppo_lab"}
    if names:
        names |= {kind.__module__ for kind in _subclasses(sys.modules["ppo_lab"].Variant)}
    return sorted({file for name in names if (file := getattr(sys.modules.get(name), "__file__", None))})


def _subclasses(kind: type) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def warm(requests: list[dict[str, Any]]) -> None:
    """Run one iteration of each request, which leaves its kernels in the cache."""

    def stop(model: Any) -> None:
        raise _Finished

    for request in requests:
        with suppress(Exception):  # the request's own race will report it
            train(stop, **request)


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)  # neither libraries nor worker processes can write to this one
    os.dup2(2, 1)
    request = json.loads(sys.argv[1])
    if "warm" in request:
        warm(request["warm"])
    else:
        train(Turns(lambda figures: print(json.dumps(figures), file=replies)), **request)


if __name__ == "__main__":
    main()
