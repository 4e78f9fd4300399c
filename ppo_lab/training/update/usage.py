"""Notices a parameter that a variant has added and that its phases never train."""

import warnings
from collections.abc import Mapping

from torch import Tensor

from ppo_lab.variant.phase import Phase


class ParameterUsage:
    """What the phases have done with each parameter, since the model was made or loaded."""

    def __init__(self) -> None:
        self._listed: set[Tensor] = set()
        self._reached: set[Tensor] = set()
        self._reported: set[Tensor] = set()
        self._has_seen_a_phase_loss = False

    def note(self, phase: Phase) -> None:
        """Call this after a phase has run."""
        self._listed.update(phase.parameters)
        self._reached.update(parameter for parameter in phase.parameters if parameter.grad is not None)
        self._has_seen_a_phase_loss |= phase.loss is not None

    def warn(self, variant: str, added: Mapping[str, Tensor]) -> None:
        """Warn once of each of the `added` parameters that has not been trained.

        One that is listed and gets no gradient may be waiting for a later phase, unless a `Phase.loss` has run.
        """
        trained = self._reached if self._has_seen_a_phase_loss else self._listed
        names = {each: name for name, each in added.items() if each not in trained and each not in self._reported}
        if self._listed and names:
            self._reported.update(names)
            warnings.warn(
                f"No phase of the variant {variant} has trained {', '.join(names.values())}. List a parameter in the "
                "phase whose loss uses it, or call requires_grad_(False) on it.",
                stacklevel=4,
            )
