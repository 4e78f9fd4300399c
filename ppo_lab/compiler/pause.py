"""Lets a program stop in the middle for other code to run, and then go on with its intermediate results intact."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ppo_lab.compiler.steps import TorchCall

_OPERATORS = torch.library.Library("ppo_lab", "FRAGMENT")
_OPERATORS.define("pause(Tensor(a!)[] filled) -> ()")
_OPERATORS.impl("pause", lambda filled: None, "CompositeExplicitAutograd")


def pause(filled: Sequence[Tensor]) -> None:
    """Mark the point at which `Program.replay` calls its `at_pause`, which writes `filled`. In torch it does nothing.

    No step moves across that point.
    """
    torch.ops.ppo_lab.pause(list(filled))


def is_pause(step: object) -> bool:
    return isinstance(step, TorchCall) and step.op is torch.ops.ppo_lab.pause.default
