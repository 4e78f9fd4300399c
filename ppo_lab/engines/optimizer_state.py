"""What the fast engines need to know about torch's optimizers."""

from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module

from ppo_lab.engines.interface import PhaseInputs
from ppo_lab.errors import UnsupportedError
from ppo_lab.users_code import is_library_class, patched_method
from ppo_lab.utils.patches import callees_in

_GLOBAL_HOOKS = [getattr(optimizer_module, f"_global_optimizer_{when}_hooks", {}) for when in ("pre", "post")]


def is_plain(optimizer: Optimizer) -> bool:
    """Whether an optimizer is torch's or SB3's, with no hook, patch or scheduler that needs its `step` called."""
    if not is_library_class(type(optimizer)) or "step" in vars(optimizer):
        return False
    if callees_in(type(optimizer).__mro__[:-2], ("step",)).replaced():  # all classes but `Optimizer` and `object`
        return False
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or any(_GLOBAL_HOOKS)
    return not hooked and not any(group.get("differentiable") for group in optimizer.param_groups)


def ensure_adam_state(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> dict[str, Tensor]:
    """Return Adam's state for a parameter, creating it as the first step would. The step count is put on its device."""
    state = optimizer.state[parameter]
    if not state:
        moments = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
        state.update(step=torch.zeros(()), **{name: torch.zeros_like(parameter) for name in moments})
    state["step"] = state["step"].to(parameter.device, torch.float32)
    return state


def require_cleared_gradients(inputs: PhaseInputs) -> None:
    """Refuse a phase in which SB3 would not start each minibatch from a gradient of zero, as the fast engines do.

    SB3 clears gradients through the optimizer. A parameter outside the optimizer therefore accumulates its gradient,
    which still counts when SB3 clips.
    """
    for optimizer in inputs.optimizers:
        if type(optimizer).zero_grad is not Optimizer.zero_grad or patched_method(optimizer, ["zero_grad"]):
            raise UnsupportedError(f"the optimizer {type(optimizer).__name__} has a zero_grad of its own")
    covered = [group["params"] for optimizer in inputs.optimizers for group in optimizer.param_groups]
    trained = filter(attrgetter("requires_grad"), inputs.phase.parameters)
    if not set(map(id, chain(*covered))).issuperset(map(id, trained)):
        raise UnsupportedError("the optimizer leaves out parameters that require a gradient")
