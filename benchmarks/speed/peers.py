"""Whole training on a CPU, beside the peers. Rewrites the table and the chart in the docs.

Each contender runs in its own process. The first round tries one thread and all, and later rounds keep the better.
"""

import argparse
import os
import sys
from statistics import median
from typing import Any

from benchmarks.common import ROOT, in_own_process, publish, published, spread, table

PEERS = {"SB3": {"contender": "sb3"}, "SBX": {"contender": "sbx"}, "rejax": {"contender": "rejax"}}
PEERS["sb3-contrib"] = {"contender": "sb3_contrib"}
PEERS["RLtools"] = {"contender": "rltools"}
PEERS["SB3 on SubprocVecEnv"] = {"contender": "sb3", "backend": "subproc"}
ALONE = "environments alone"
# Without a backend we step SB3's own environments, as a script does that only changes its import.
OURS: dict[str, dict[str, Any]] = {
    "PPO Lab": {},
    "PPO Lab, `ppo_split_optim`": {"settings": {"variant": "ppo_split_optim"}},
    "PPO Lab, `spo`": {"settings": {"variant": "spo"}},
    "PPO Lab, `ppo_kl_penalty`": {"settings": {"variant": "ppo_kl_penalty"}},
    "PPO Lab, a user's variant": {"settings": {"variant": "benchmarks/speed/user_variant.py"}},
    "PPO Lab, `sync`": {"backend": "sync"},
    "PPO Lab, `workers`": {"backend": "workers"},
    "PPO Lab, `bf16`": {"settings": {"precision": "bf16"}},
    "PPO Lab, `tensor`": {"backend": "tensor"},
}
CONTENDERS = {
    "cartpole-1": ["SB3", "SBX", *list(OURS)[:5]],
    "cartpole-8": ["SB3", "SBX", "rejax", "PPO Lab", "PPO Lab, `sync`", "PPO Lab, `tensor`"],
    **{name: ["SB3", "PPO Lab"] for name in ("elu-4", "extractor-4", "subclass-4", "gsde-4")},
    **{name: ["sb3-contrib", "PPO Lab"] for name in ("masked-4", "lstm-8", "lstm-1")},
    "pendulum-4": ["SB3", "RLtools", "PPO Lab, `sync`", "PPO Lab, `tensor`"],
    "cheetah-8": ["SB3", "SBX", "PPO Lab"],
    "cartpole-1024": ["SB3", "SBX", "rejax", "PPO Lab, `tensor`"],
    "pong-16": ["SB3", "SB3 on SubprocVecEnv", "PPO Lab", "PPO Lab, `workers`", "PPO Lab, `bf16`"],
}
# Our run of `cartpole-8` is timed for under a second, so its rate varies the most.
REPEATS = dict.fromkeys(CONTENDERS, 3) | {"cartpole-8": 9}
Runs = dict[str, list[dict[str, Any]]]


def run(workload: str, name: str, threads: int, peers: str) -> dict[str, Any]:
    request: dict[str, Any] = PEERS.get(name) or {
        "contender": "alone" if name == ALONE else "ours",
        **OURS.get(name, {}),
    }
    request = request | {"settings": request.get("settings", {}) | {"device": "cpu"}}
    python = peers if name in PEERS else sys.executable
    result = in_own_process(
        "benchmarks.measure", python, {"JAX_PLATFORMS": "cpu"}, workload=workload, threads=threads, **request
    )
    return result | {"threads": threads}


def race(workload: str, repeats: int, peers: str) -> Runs:
    counts = sorted({1, os.cpu_count() or 1})
    counts = counts[-1:] if workload == "pong-16" else counts  # convolutions gain from every core
    runs: Runs = {}
    for _ in range(repeats):
        for name in (*CONTENDERS[workload], ALONE):
            tried = [runs[name][0]["threads"]] if name in runs else [1] if name == ALONE else counts
            best = max((run(workload, name, threads, peers) for threads in tried), key=lambda result: result["rate"])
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="only these; the other rows of the table stay")
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the Python that has the peers")
    parser.add_argument("--repeats", type=int, help="rounds of every workload")
    args = parser.parse_args()
    run("cartpole-8", "PPO Lab", 2, args.peers)  # compiles the kernels
    races = {name: race(name, args.repeats or REPEATS[name], args.peers) for name in args.workloads or CONTENDERS}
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
