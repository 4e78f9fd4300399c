"""One captured function."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._library.custom_ops import _maybe_get_opdef
from torch.distributions.kl import _KL_REGISTRY

from ppo_lab.engines.graphs.audit import (
    Capturable,
    TraceResult,
    audit,
    first_difference,
    one_at_a_time,
    out_of_memory,
    trace,
)
from ppo_lab.engines.graphs.backend import Backend
from ppo_lab.errors import UnsupportedError, describe, is_users_file
from ppo_lab.policy.inspection import are_builtin
from ppo_lab.utils.attributes import AttributeSnapshot
from ppo_lab.utils.reads import ReadSet

# The methods and attributes of variants, layers and tensor environments that our captured functions use.
_CAPTURED = (
    *("surrogate", "value_loss", "extra_loss", "state", "forward"),
    *("initial_state", "observe", "transition", "max_episode_steps"),
)


class Graph:
    """A function that was audited, captured, and checked: its replay gave the same results as the function itself.

    Call `replay` to run it again, and read its results in `outputs`. The runs in the constructor are undone, so
    weights, other existing tensors and random generators end as they began.
    """

    def __init__(self, capturable: Capturable, backend: Backend, pool: str, tolerance: float = 1e-3) -> None:
        self._capturable = capturable
        self._backend = backend
        with one_at_a_time:
            trial = audit(capturable, backend)
            # The tracer holds on to every tensor that the graph points to, so a replay never touches freed memory.
            self._tracer = trial.tracer
            generators, attributes = capturable.rng_state(backend.device), AttributeSnapshot(capturable.owners)
            try:
                with capturable.context():
                    self.replay, self.outputs = backend.capture(capturable.fn, pool, capturable.generators)
                generators.restore()
                agrees = self._replay_agrees(trial, tolerance)
            except torch.OutOfMemoryError as error:
                raise UnsupportedError(out_of_memory(error)) from error
            except Exception as error:
                # A CUDA error goes on with general advice on debugging.
                raise UnsupportedError(f"the capture failed: {describe(error, first_line_only=True)}") from error
            finally:
                generators.restore()
                attributes.restore()  # a failed capture may have left an uncomputed tensor in an attribute
        if not agrees:
            raise UnsupportedError(
                f"a replay of the captured graph did not agree with eager torch{self._users_lines()}"
            )
        self._tracer.writes.clear()
        self._remember_reads()
        self._operator_reads = {op: self._find_operator_reads(op) for op in self._tracer.custom_operators}

    @property
    def incomparable(self) -> str | None:
        """Something that the code reads and that cannot be compared, so that `stale_line` must trace it every time."""
        return self._reads.incomparable

    def stale_line(self) -> str | None:
        """The file and line at which the Python code no longer does what was captured, or None.

        The code is traced again only if a value that it can read has changed, or cannot be compared.
        """
        for op, reads in self._operator_reads.items():
            if reads.changed():  # a trace cannot see inside the operator, so any change counts
                return f"the operator {op.name()}"
        if not self.incomparable and not self._reads.changed() and self._kl_formulas == _KL_REGISTRY:
            return None
        with one_at_a_time, AttributeSnapshot(self._capturable.owners):
            place = first_difference(self._tracer, trace(self._capturable, self._backend).tracer)
        if place is None and not self.incomparable:
            self._remember_reads()
        return place

    def _remember_reads(self) -> None:
        """Note the Python values that the code can read, as they are now, for `stale_line` to compare with."""
        self._kl_formulas: dict[Any, Any] = dict(_KL_REGISTRY)
        owners, device = list(self._capturable.owners or [self._capturable.fn]), self._backend.device
        # `kl_divergence` finds a user's formula in this registry, so no code names it.
        owners += [fn for fn in _KL_REGISTRY.values() if not str(fn.__module__).startswith(("torch.", "ppo_lab."))]
        # `PolicyChangeDetector` checks torch's own layers at the start of each stage. They need checking after each
        # epoch too only if the variant's code can reach them.
        users = [owner for owner in owners if not (isinstance(owner, nn.Module) and are_builtin(owner.modules()))]
        needs_layers = ReadSet(users, (*_CAPTURED, "after_epoch"), device).may_reach_networks
        self._reads: ReadSet = ReadSet(owners if needs_layers else users, _CAPTURED, device)

    def _find_operator_reads(self, op: torch._ops.OpOverload) -> ReadSet:
        definition = _maybe_get_opdef(op)  # None for an operator that was not made by `torch.library.custom_op`
        functions = [] if definition is None else [definition._backend_fns, definition._backward_fn]
        return ReadSet(functions, (), self._backend.device)

    def _replay_agrees(self, trial: TraceResult, tolerance: float) -> bool:
        try:
            self.replay()
            self._backend.wait()
            replayed = [*self.outputs, *(write.contents() for write in trial.tracer.writes)]
            return len(replayed) == len(trial.results) and all(
                _close(got.detach(), want, tolerance) for got, want in zip(replayed, trial.results, strict=True)
            )
        finally:
            trial.tracer.undo()
            self._backend.wait()

    def _users_lines(self) -> str:
        lines = [
            place for place in dict.fromkeys(self._tracer.places) if is_users_file(place.rpartition(":")[0] or __file__)
        ]
        return f", in a function that runs {', '.join(lines[:4])}" if lines else ""


def _close(got: Tensor, want: Tensor, tolerance: float) -> bool:
    """Whether two results agree, relative to the largest entry. Some CUDA kernels add in no fixed order."""
    if got.shape != want.shape or not want.is_floating_point() or want.numel() == 0:
        return torch.equal(got, want)
    scale = want.nan_to_num(0.0, 0.0, 0.0).abs().max().item()
    return torch.allclose(got, want, rtol=0, atol=tolerance * scale + 1e-7, equal_nan=True)
