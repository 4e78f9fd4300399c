"""Runs the graphs of a CPU many times over, without Python in between."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial

import numpy as np

from ppo_lab.capture.graph import Graph
from ppo_lab.compiler.series import Series, keep, load, stop_above, stop_unless_finite
from ppo_lab.engines.interface import KL

# What one series may hold of observations or of noise. It also bounds how long Ctrl-C waits for a rollout.
_MOST_BYTES = 2**20
# The same for an update: the samples that one call goes through.
_MOST_SAMPLES = 2**16
# A graph usually needs a series of one length, and a shorter one for the rest.
_KEPT_SERIES = 3


class CompiledActing:
    """The `ActingSeries` of an acting graph, which reads `inputs` and writes `outputs`."""

    def __init__(
        self,
        graph: Graph,
        inputs: np.ndarray,
        outputs: Mapping[str, np.ndarray],
        steps: int,
        draws_ahead: bool,
        require_numbers: Callable[[], None],
    ) -> None:
        arrays, steps = {"observations": inputs, **outputs}, min(steps, 1 + _MOST_BYTES // inputs.nbytes)
        self.rows = {name: np.empty((steps, *array.shape), array.dtype) for name, array in arrays.items()}
        checked = [each for each in (inputs, outputs["log_probs"]) if each.dtype in (np.float32, np.float64)]
        calls = [*(keep(self.rows[name], array) for name, array in arrays.items()), *map(stop_unless_finite, checked)]
        self.run = Series([graph.program, *calls], steps, draws_ahead).run
        self.inputs, self.require_numbers, self.blame = inputs, require_numbers, graph.blame
        self.is_stale = graph.users_reads.changed if graph.runs_users_code else None


class Replays:
    """Replays one graph many times."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._at_once = 1 + _MOST_BYTES // max(1, sum(draw.target.nbytes for draw in graph.program.draws))
        self._series = lru_cache(_KEPT_SERIES)(partial(Series, [graph.program]))

    def run(self, count: int) -> Iterator[int]:
        """Yields the number of replays of each call, also before it raises."""
        for start in range(0, count, self._at_once):
            series = self._series(rows := min(self._at_once, count - start))
            try:
                series.run(0, rows)
            except Exception as error:
                yield series.completed
                raise self._graph.blame(error) from error
            yield rows


class GradientSteps:
    """Runs the graph of the gradient and then that of the optimizers, for each row of (steps, size) indices."""

    taken: list[np.ndarray]
    """The statistics of each step that the latest `run` took, also if it raised."""

    def __init__(self, gradient: Graph, apply: Graph, indices: np.ndarray, stats: np.ndarray) -> None:
        """The first graph reads `indices`, and writes `stats`."""
        self._gradient, self._at_once = gradient, 1 + _MOST_SAMPLES // len(indices)
        self._series = lru_cache(_KEPT_SERIES)(partial(_steps_in_rows, gradient, apply, indices, stats))

    def run(self, minibatches: np.ndarray, kl_limit: float | None) -> bool:
        """Returns whether a KL above the limit has stopped it, before that minibatch's optimizers."""
        self.taken = []
        for start in range(0, len(minibatches), self._at_once):
            rows = minibatches[start : start + self._at_once]
            series, indices, stats = self._series(len(rows), kl_limit)
            indices[:] = rows
            try:
                stopped_at = series.run(0, len(rows))
            except Exception as error:
                self.taken.extend(stats[: series.completed].copy())
                raise self._gradient.blame(error) from error
            self.taken.extend(stats[: None if stopped_at is None else stopped_at + 1].copy())
            if stopped_at is not None:
                return True
        return False


def _steps_in_rows(
    gradient: Graph, apply: Graph, indices: np.ndarray, stats: np.ndarray, count: int, kl_limit: float | None
) -> tuple[Series, np.ndarray, np.ndarray]:
    """A series of gradient steps, with the rows of indices that it reads and those of statistics that it writes."""
    all_indices, all_stats = (np.empty((count, *each.shape), each.dtype) for each in (indices, stats))
    stops = [] if kl_limit is None else [stop_above(stats[KL:], kl_limit)]
    parts = load(indices, all_indices), gradient.program, keep(all_stats, stats), *stops, apply.program
    return Series(parts, count), all_indices, all_stats
