"""Learning curves, from the episodes of training."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ppo_lab.analysis.arms import Arm
from ppo_lab.analysis.tables import printable
from ppo_lab.analysis.verdicts import interquartile_mean

_POINTS, _MOST_ARMS = 50, 20
_STEPS, _RETURN, _SECONDS = range(3)


def read_episodes(folder: Path) -> np.ndarray:
    """The timestep, return and time of each episode, as (episodes, 3). Damaged or half-written lines are skipped."""
    try:
        lines = (folder / "episodes.csv").read_text(encoding="ascii", errors="replace").split("\n")[1:-1]
    except OSError:
        lines = []
    try:
        table = np.loadtxt(lines, delimiter=",", usecols=(0, 2, 4), ndmin=2) if any(lines) else np.zeros((0, 3))
    except ValueError:
        table = np.array([row for line in lines if (row := _row(line))]).reshape(-1, 3)
    return table[np.isfinite(table).all(axis=1)]


def curve(episodes: Sequence[np.ndarray], axis: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Points along `axis`, the interquartile mean of the runs' returns there, and the half-width of its interval.

    The curve ends where the shortest run does.
    """
    edges = np.linspace(0, max(1e-9, min(each[:, axis].max() for each in episodes)), _POINTS + 1)
    rows = []
    for each in episodes:
        counts, sums = (np.histogram(each[:, axis], edges, weights=weights)[0] for weights in (None, each[:, _RETURN]))
        filled = counts > 0
        places, means = (edges[1:][filled], sums[filled] / counts[filled]) if filled.any() else ([0], each[:1, _RETURN])
        rows.append(np.interp(edges[1:], places, means))
    return edges[1:], *interquartile_mean(np.array(rows))


def draw(envs: Mapping[str, Sequence[Arm]]) -> Figure:
    """A row of panels for each environment: against steps, and against seconds of training."""
    figure = Figure(figsize=(13, 4 * len(envs)), layout="constrained")
    for panels, (env, arms) in zip(
        figure.subplots(len(envs), 2, squeeze=False, sharey="row"), envs.items(), strict=True
    ):
        colours, lines, labels = colormaps["tab10" if len(arms) <= 10 else "tab20"], [], []
        common = set.intersection(*(set(arm.name.split(",")[1:]) for arm in arms))
        for index, arm in enumerate(arms[:_MOST_ARMS]):
            runs = arm.scored or arm.runs
            episodes = [found for run in runs if len(found := read_episodes(run.folder))]
            for panel, axis in zip(panels, (_STEPS, _SECONDS), strict=True) if episodes else ():
                places, middle, half = curve(episodes, axis)
                [line] = panel.plot(places, middle, color=colours(index))
                panel.fill_between(places, middle - half, middle + half, color=colours(index), alpha=0.15, linewidth=0)
            if episodes:
                lines.append(line)
                name = ",".join(word for word in arm.name.split(",") if word not in common)
                labels.append(f"{printable(name)[:70]} ({len(episodes)} of {len(arm.runs)} runs)")
        more = f", the first {_MOST_ARMS} of {len(arms)} arms" if len(arms) > _MOST_ARMS else ""
        panels[0].set_title(printable(env) + more, loc="left", parse_math=False)
        panels[0].set(xlabel="environment steps", ylabel="return in training (IQM, 95% band)")
        panels[0].xaxis.set_major_formatter(EngFormatter())
        panels[1].set(xlabel="seconds")
        for text in panels[1].legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8).get_texts():
            text.set_parse_math(False)
    return figure


def _row(line: str) -> list[float] | None:
    try:
        steps, _, total, _, seconds = map(float, line.split(","))
    except ValueError:
        return None
    return [steps, total, seconds]
