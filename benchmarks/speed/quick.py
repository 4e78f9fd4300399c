"""The quick form of `make bench`: one row of each workload in a few short turns, beside SB3 or an earlier commit."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.speed.against import Row, beside_commit, print_races
from benchmarks.speed.contenders import CONTENDERS, our_rows, request_for
from benchmarks.speed.turns import Contender, Schedule
from benchmarks.workloads import WORKLOADS

# For each workload, two starts take about 10 s, and the turns about 5 s.
SCHEDULE = Schedule(turns=7, turn_seconds=0.25, budget_seconds=4)
# One minibatch an epoch, at the same work for each step.
PONG_STEPS = 16
RESIZED = {"pong-16": {"settings": WORKLOADS["pong-16"].settings | {"n_steps": PONG_STEPS}}}


def row_for(workload: str, threads: int, source: Path | None) -> Row:
    """Our first row of the workload. Its rival is the commit in `source`, or else SB3, sb3-contrib or rsl_rl."""
    name, peer = our_rows(workload)[0], CONTENDERS[workload][0]
    ours, theirs = (
        Contender(request_for(workload, each, threads) | {"resize": RESIZED.get(workload)}) for each in (name, peer)
    )
    return beside_commit(name, ours, source) if source else Row(name, ours, peer, theirs)


def run(source: Path | None, workloads: Sequence[str], threads: int) -> int:
    print(
        f"Cut from the full benchmark: one row of each workload, one rival, and {SCHEDULE.min_turns} to "
        f"{SCHEDULE.turns} turns of {SCHEDULE.turn_seconds} s or one iteration.\n"
        f"`pong-16` has `n_steps` {PONG_STEPS}, so it holds less memory. Threads on each side: {threads}."
    )
    return print_races([row_for(workload, threads, source) for workload in workloads], SCHEDULE)
