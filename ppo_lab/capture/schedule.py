"""When a graph is compared with plain torch."""

import math

from ppo_lab.capture.search import Scope


class CheckSchedule:
    """Counts a graph's uses, and the rounds of work since its capture. The counts alone decide, never a clock.

    In the round of its capture, it is checked at its uses 2, 4, 8 and so on. After that it is checked at its first use
    in the rounds 1, 2, 4, 16, 64 and so on. If it runs only the libraries' code, they are the rounds 1, 8, 64, and the
    first is left out if it runs no layer at all.
    """

    def __init__(self, scope: Scope) -> None:
        self._first_growth, self._growth = (2, 4) if scope.methods else (8, 8)
        self._uses, self._next_use = 0, 2.0
        self._rounds, self._next_round = 0, 1 if scope.owners else self._growth

    @property
    def is_pending(self) -> bool:
        """Whether a check is still to come in this round."""
        return self._next_use < math.inf

    def count_use(self) -> bool:
        """Returns whether this use must be checked."""
        self._uses += 1
        return self._uses >= self._next_use

    def note_check(self, is_last: bool = False) -> None:
        self._next_use = math.inf if self._rounds or is_last else 2 * self._uses

    def next_round(self, longest_gap: int) -> None:
        """A check that is still pending stays so."""
        self._rounds += 1
        if self._rounds >= self._next_round:
            growth = self._growth if self._rounds >= 4 else self._first_growth
            self._next_use, self._next_round = 0, min(self._rounds * growth, self._rounds + longest_gap)
