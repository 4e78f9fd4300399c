"""What the fast engines need to know about torch's optimizers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module

from ppo_lab.core.engine import Job
from ppo_lab.core.errors import Unsuited
from ppo_lab.core.inspection import patched_method

_GLOBAL_HOOKS = [getattr(optimizer_module, f"_global_optimizer_{when}_hooks", {}) for when in ("pre", "post")]


def is_plain(optimizer: Optimizer, kinds: Sequence[type]) -> bool:
    """Whether an optimizer is one of `kinds`, with no hook, patch or scheduler that waits for a call of its `step`."""
    if type(optimizer) not in kinds or patched_method(optimizer, ["step"]):
        return False
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or any(_GLOBAL_HOOKS)
    return not hooked and not any(group["differentiable"] for group in optimizer.param_groups)


def ensure_adam_state(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> dict[str, Tensor]:
    """Adam's state as its first step would make it, with the count on the parameter's device."""
    state = optimizer.state[parameter]
    if not state:
        moments = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
        state.update(step=torch.zeros(()), **{name: torch.zeros_like(parameter) for name in moments})
    state["step"] = state["step"].to(parameter.device, torch.float32)
    return state


def require_cleared_gradients(job: Job) -> None:
    """The fast engines start each minibatch from a gradient of zero.

    SB3 leaves that to the optimizer. So it never clears a parameter outside the optimizer, yet counts it when clipping.
    """
    for optimizer in job.optimizers:
        if type(optimizer).zero_grad is not Optimizer.zero_grad or patched_method(optimizer, ["zero_grad"]):
            raise Unsuited(f"the optimizer {type(optimizer).__name__} has a zero_grad of its own")
    covered = {p for optimizer in job.optimizers for group in optimizer.param_groups for p in group["params"]}
    if any(parameter.requires_grad and parameter not in covered for parameter in job.phase.parameters):
        raise Unsuited("the optimizer leaves out parameters that require a gradient")
