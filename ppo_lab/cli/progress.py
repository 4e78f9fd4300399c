"""The progress bar. It reads the model from a thread of its own, so training pays nothing per step."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

if TYPE_CHECKING:
    from ppo_lab.algorithm import PPO

_REDRAW_SECONDS, _LINE_SECONDS = 0.5, 10.0


class Meter:
    """Describes a model's progress in one line, with its speed over the last few readings."""

    def __init__(self, model: PPO) -> None:
        self._model = model
        self._readings = deque([(time.monotonic(), model.num_timesteps)], maxlen=20)

    def text(self) -> str:
        self._readings.append((time.monotonic(), self._model.num_timesteps))
        (start, first), (now, steps) = self._readings[0], self._readings[-1]
        return f"{steps:,} steps, {(steps - first) / max(now - start, 1e-9):,.0f} steps/s, {recent_return(self._model)}"


def recent_return(model: PPO) -> str:
    episodes = list(model.ep_info_buffer or ())
    return f"return {return_text(fmean(episode['r'] for episode in episodes))}" if episodes else "no episode yet"


@contextmanager
def repeating(seconds: float, fn: Callable[[], None]) -> Iterator[None]:
    """A context in which a thread calls `fn` every so many seconds."""
    done = threading.Event()

    def follow() -> None:
        while not done.wait(seconds):
            fn()

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def new_bar(shown: bool = True) -> Progress:
    columns = (BarColumn(), TextColumn("{task.description}", markup=False), TimeRemainingColumn())
    return Progress(*columns, console=Console(), auto_refresh=False, transient=True, disable=not shown)


@contextmanager
def showing_progress(model: PPO, total: int) -> Iterator[None]:
    """A context that shows a progress bar on a terminal. If the output is a file, it prints a line now and then."""
    meter, bar = Meter(model), new_bar()
    if not bar.console.is_terminal:
        with repeating(_LINE_SECONDS, lambda: print(meter.text(), flush=True)):
            yield
        return
    task = bar.add_task("", total=total)

    def redraw() -> None:
        bar.update(task, completed=model.num_timesteps, description=meter.text(), refresh=True)

    with bar, repeating(_REDRAW_SECONDS, redraw):
        yield


def score_text(evaluation: Mapping[str, Any]) -> str | None:
    """A run's final return, and where it is from."""
    if "training_episodes" in evaluation:
        last = counted(evaluation["training_episodes"], "training episode")
        return f"score {return_text(evaluation['return'])} from its last {last}, without an evaluation"
    return f"evaluation {return_text(evaluation['return'])}" if "return" in evaluation else None


def return_text(value: float, decimals: int = 1) -> str:
    """A return under 1 gets three digits, so that it is not shown as 0."""
    return f"{value:.3g}" if 0 < abs(value) < 1 else f"{value:.{decimals}f}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
