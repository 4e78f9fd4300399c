"""The one rule for when capturing again stops paying."""

from collections import defaultdict

# A count fades with each round of work. It passes the limit at the fifth change in a row, or in the long run if every
# third round brings one. A capture takes about as long as a few rounds of plain torch.
_DECAY_PER_ROUND, _LIMIT = 0.9, 3.5


class RecaptureBudget:
    """Counts how often each kind of graph had to be captured again of late."""

    def __init__(self) -> None:
        self._counts: dict[str | None, float] = defaultdict(float)

    def spend(self, kind: str | None = None) -> None:
        """Count a change that outdates one kind of graph, or with None all of them."""
        self._counts[kind] += 1

    def is_spent(self, kind: str) -> bool:
        return self._counts[kind] + self._counts[None] > _LIMIT

    def next_round(self) -> None:
        for kind in self._counts:
            self._counts[kind] *= _DECAY_PER_ROUND
