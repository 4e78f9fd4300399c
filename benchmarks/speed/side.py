"""One side of a race: a process that trains in one long `learn`, and waits between iterations for its turn.

It may have an earlier commit's `ppo_lab` on its path, so it uses the public API only. It writes a line of JSON after
its first update. Then, for each number of seconds that it reads, it trains at least that long and writes its rate. At
the end of its input it writes its peak memory, its engines, where its time went, and the files of the code that it ran.
"""

import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import replace
from typing import Any
from unittest import mock

from benchmarks.common import children_mib, peak_mib
from benchmarks.measure import algorithm_for, build, env_for
from benchmarks.speed.other_loops import LOOPS
from benchmarks.workloads import WORKLOADS

_ENDLESS_STEPS = 10**12


class _Finished(Exception):
    """Ends `learn`."""


class Turns:
    """Called after each iteration. Once the turn's time is up, it reports the rate and waits for the next turn."""

    def __init__(self, reply: Callable[[dict[str, Any]], None]) -> None:
        self._reply = reply
        self._start_step, self._start, self._seconds, self._total = 0, time.perf_counter(), 0.0, 0.0
        self.spent: dict[str, float] = defaultdict(float)
        """The seconds that each timed part has taken in all turns."""

    def __call__(self, steps: int, model: Any = None) -> None:
        elapsed = time.perf_counter() - self._start
        if elapsed < self._seconds:
            return
        if self._start_step:
            self._total += elapsed
        else:  # the first iteration is not a turn
            self.spent.clear()
        self._reply({"rate": (steps - self._start_step) / elapsed})
        if not (line := sys.stdin.readline()):
            shares = {name: seconds / self._total for name, seconds in self.spent.items()}
            figures = {"peak_mib": peak_mib() + children_mib(), "engines": getattr(model, "engines", {})}
            self._reply(figures | {"files": loaded_files(), "shares": shares})
            raise _Finished
        self._start_step, self._start, self._seconds = steps, time.perf_counter(), float(line)


def train(
    turns: Turns,
    contender: str,
    workload: str,
    threads: int,
    backend: str | None = None,
    settings: dict[str, Any] | None = None,
    resize: dict[str, Any] | None = None,
) -> None:
    """Train until `turns` raises `_Finished`. A subclass calls it, since a callback would slow every step."""
    work = replace(WORKLOADS[workload], **resize or {})
    if contender in ("sbx", "rejax"):  # JAX sizes its pool by the cores that it may use
        os.environ["JAX_PLATFORMS"] = "cpu"
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    if contender == "rsl_rl":
        __import__("torch").set_num_threads(threads)
    if contender in LOOPS:  # before torch is imported, with which RLtools must not share a process
        for steps in LOOPS[contender](work):
            turns(steps)

    import torch

    torch.set_num_threads(threads)

    class Pausing(algorithm_for(contender, work)):
        def collect_rollouts(self, *args: Any, **kwargs: Any) -> bool:
            go_on = super().collect_rollouts(*args, **kwargs)
            turns.spent["values"] += self.logger.name_to_value.get("time/values_s", 0.0)
            return go_on

        def train(self) -> None:
            start = time.perf_counter()
            super().train()
            if contender == "sbx":  # JAX works on in the background
                sys.modules["jax"].block_until_ready((self.policy.actor_state.params, self.policy.vf_state.params))
            turns.spent["update"] += time.perf_counter() - start
            turns(self.num_timesteps, self)

    with closing(env_for(work, backend)) as env, _timing_physics(env, turns.spent):
        build(Pausing, env, work, settings or {}).learn(_ENDLESS_STEPS)


def _timing_physics(env: Any, spent: dict[str, float]) -> AbstractContextManager[Any]:
    """Adds up the time in `mujoco.batch`'s step, which is `mj_step` on all threads."""
    if not getattr(env.unwrapped, "is_batched", False):
        return nullcontext()
    from mujoco.batch import Batch

    def step(*arguments: Any, bare: Any = Batch.step) -> None:
        start = time.perf_counter()
        bare(*arguments)
        spent["physics"] += time.perf_counter() - start

    return mock.patch.object(Batch, "step", step)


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

    def stop(figures: dict[str, Any]) -> None:
        raise _Finished

    for request in requests:
        with suppress(Exception):  # the request's own race will report it
            train(Turns(stop), **request)


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)  # neither libraries nor worker processes can write to this one
    os.dup2(2, 1)
    request = json.loads(sys.argv[1])
    if "warm" in request:
        warm(request["warm"])
    else:
        with suppress(_Finished):
            train(Turns(lambda figures: print(json.dumps(figures), file=replies)), **request)


if __name__ == "__main__":
    main()
