"""Whole training on a CPU, beside the peers. Rewrites the table and the chart in the docs.

Each contender runs in its own process. The first round tries one thread and all, and later rounds keep the better.
"""

import os
import sys
from collections.abc import Sequence
from operator import itemgetter
from statistics import median
from typing import Any

from benchmarks.common import ROOT, in_own_process, publish, published, spread, table
from benchmarks.speed.contenders import ALONE, CONTENDERS, OURS, PEERS, request_for

# Our run of `cartpole-8` is timed for under a second, so its rate varies the most.
REPEATS = dict.fromkeys(CONTENDERS, 3) | {"cartpole-8": 9}
Runs = dict[str, list[dict[str, Any]]]


def time_once(workload: str, name: str, threads: int, peers: str) -> dict[str, Any]:
    python, request = peers if name in PEERS else sys.executable, request_for(workload, name, threads)
    result = in_own_process("benchmarks.measure", python, {"JAX_PLATFORMS": "cpu"}, **request)
    return result | {"threads": threads}


def race(workload: str, repeats: int, peers: str) -> Runs:
    counts = sorted({1, os.cpu_count() or 1})
    counts = counts[-1:] if workload == "pong-16" else counts  # convolutions gain from every core
    runs: Runs = {}
    for _ in range(repeats):
        for name in (*CONTENDERS[workload], ALONE):
            tried = [runs[name][0]["threads"]] if name in runs else [1] if name == ALONE else counts
            best = max((time_once(workload, name, threads, peers) for threads in tried), key=itemgetter("rate"))
            runs.setdefault(name, []).append(best)
            print(f"{workload}, {name}: {best['rate']:,.0f} steps/s", file=sys.stderr, flush=True)
    return runs


def middle(results: list[dict[str, Any]], key: str = "rate") -> float:
    return median(result[key] for result in results)


def rows(workload: str, runs: Runs) -> list[list[str]]:
    found = []
    for name, results in runs.items():
        row = [f"`{workload}`", name, spread([result["rate"] for result in results]), "", "", "", "", ""]
        if name in OURS:
            row[3] = ", ".join(f"{middle(results) / middle(runs[peer]):.1f} {peer}" for peer in PEERS if peer in runs)
        if results[0].get("physics_share"):
            cost = median(1 / (each["physics_share"] + each["update_share"]) for each in results)
            row[3] += f"; {cost:.2f} the cost of `mj_step` and the update"
        if name != ALONE:
            row[4:7] = (
                str(results[0]["threads"]),
                f"{middle(results, 'first_update_s'):.1f}",
                f"{middle(results, 'peak_mib'):.0f}",
            )
        if "update_share" in results[0]:
            values, update = middle(results, "values_share"), middle(results, "update_share")
            row[7] = " / ".join(f"{100 * share:.0f}" for share in (1 - values - update, values, update))
        found.append(row)
    return found


def chart(rows: list[list[str]]) -> None:
    import matplotlib.pyplot as plt

    races: dict[str, dict[str, float]] = {}
    for workload, name, rate, *_ in rows:
        races.setdefault(workload.strip("`"), {})[name] = float(rate.split()[0].replace(",", ""))
    sizes = [len(runs) for runs in races.values()]
    figure, panels = plt.subplots(
        len(races), figsize=(7, 0.36 * sum(sizes) + 1), height_ratios=sizes, layout="constrained", squeeze=False
    )
    for panel, (workload, runs) in zip(panels[:, 0], races.items(), strict=True):
        names = [name for name in runs if name != ALONE]
        colours = ["#2b7bba" if name in OURS else "#aaaaaa" for name in names]
        bars = panel.barh([name.replace("`", "") for name in names], [runs[name] for name in names], color=colours)
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.set_title(f"{workload}, steps/s", loc="left")
        panel.set_xticks([])
        panel.invert_yaxis()
        panel.margins(x=0.15)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "speed.png", dpi=110)


def run(workloads: Sequence[str], repeats: int | None, peers: str) -> None:
    """`peers` is the Python that has them. The table's rows for other workloads stay."""
    time_once("cartpole-8", "PPO Lab", 2, peers)  # compiles the kernels
    races = {name: race(name, repeats or REPEATS[name], peers) for name in workloads}
    header = [
        "workload",
        "",
        "steps/s, median (range)",
        "times",
        "threads",
        "s to first update",
        "peak MiB",
        "% collect / values / update",
    ]
    kept = published("speed")
    found = [
        row
        for name in CONTENDERS
        for row in (rows(name, races[name]) if name in races else [old for old in kept if old[0] == f"`{name}`"])
    ]
    publish("speed", table(header, found))
    chart(found)
