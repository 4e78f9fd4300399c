"""One captured function."""

import torch
from torch import Tensor
from torch._library.custom_ops import _maybe_get_opdef

from ppo_lab.capture.audit import TraceResult, audit, first_difference, one_at_a_time, out_of_memory, trace, trial_of
from ppo_lab.capture.backend import Backend, Capturable
from ppo_lab.capture.guard import Guard
from ppo_lab.capture.search import Scope
from ppo_lab.errors import UnsupportedError, describe
from ppo_lab.users_code import is_users_file

# A replay with other kernels than torch's may differ by this share of a result's norm. A ReLU whose input rounds to the
# other side of zero changes a gradient by about a tenth of that.
_OTHER_ROUNDING = 0.02
# A gradient that is zero in theory is all rounding error. So this share of the largest result's norm is allowed too.
_NOISE = 1e-5


class Graph:
    """A function that was audited, captured, and checked: its replay gave the same results as the function itself.

    Call `replay` to run it again, and read its results in `outputs`. The runs in the constructor are undone, so
    weights, other existing tensors and random generators end as they began.
    """

    def __init__(self, capturable: Capturable, backend: Backend, pool: str, tolerance: float = 1e-3) -> None:
        self._capturable = capturable
        self._backend = backend
        self.runs_users_code = bool(capturable.scope.methods)
        with one_at_a_time:
            trial = trial_of(capturable, backend)
            traced = audit(capturable, backend, trial)
            # The tracer holds on to every tensor that the graph points to, so a replay never touches freed memory.
            self._tracer = traced.tracer
            try:
                with trial, capturable.context():
                    self.replay, self.outputs = backend.capture(capturable, pool)
                with trial:
                    agrees = self._replay_agrees(traced, tolerance)
            except torch.OutOfMemoryError as error:
                raise UnsupportedError(out_of_memory(error)) from error
            except UnsupportedError:
                raise
            except Exception as error:
                # A CUDA error goes on with general advice on debugging.
                raise UnsupportedError(f"the capture failed: {describe(error, first_line_only=True)}") from error
        if not agrees:
            raise UnsupportedError(
                f"a replay of the captured graph did not agree with eager torch{self._users_lines()}"
            )
        self._tracer.writes.clear()
        self._guard_reads()
        self._operator_reads = {op: self._guard_operator(op) for op in self._tracer.custom_operators}
        self.settings = Guard.of_value(capturable.settings)
        """Guards `Capturable.settings`. After a change, the graph must be captured again."""

    def stale_line(self) -> str | None:
        """The file and line at which the Python code no longer does what was captured, or None.

        The code is traced again only if a value that it can read has changed, or cannot be compared.
        """
        for op, reads in self._operator_reads.items():
            if reads.changed():  # a trace cannot see inside the operator, so any change counts
                return f"the operator {op.name()}"
        if not self.reads.incomparable and not self.reads.changed():
            return None
        with one_at_a_time:
            again = trace(self._capturable, self._backend, trial_of(self._capturable, self._backend))
        if (place := first_difference(self._tracer, again.tracer)) is None and not self.reads.incomparable:
            self._guard_reads()
        return place

    def _guard_reads(self) -> None:
        self.reads = Guard.of_code(self._capturable.scope, self._backend.device)
        """Guards the Python values that the code can read."""
        self.users_reads = self.reads.without_layers(self._capturable.scope.modules())
        """Guards those of them that are not part of a library's layer, and is quick enough for every replay."""

    def _guard_operator(self, op: torch._ops.OpOverload) -> Guard:
        definition = _maybe_get_opdef(op)  # None for an operator that was not made by `torch.library.custom_op`
        scope = (
            Scope() if definition is None else Scope([definition._backend_fns, definition._backward_fn], ["__call__"])
        )
        return Guard.of_code(scope, self._backend.device)

    def _replay_agrees(self, traced: TraceResult, tolerance: float) -> bool:
        try:
            self.replay()
            self._backend.wait()
            replayed = [*self.outputs, *(write.contents() for write in traced.tracer.writes)]
            if len(replayed) != len(traced.results):
                return False
            pairs = [(got.detach(), want) for got, want in zip(replayed, traced.results, strict=True)]
            if self._backend.rounds_as_torch:
                return all(_close(got, want, tolerance) for got, want in pairs)
            floor = _NOISE * max(map(_finite_norm, traced.results), default=0.0)
            return all(_close_in_norm(got, want, floor) for got, want in pairs)
        finally:
            traced.tracer.undo()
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


def _close_in_norm(got: Tensor, want: Tensor, floor: float) -> bool:
    if got.shape != want.shape or not want.is_floating_point():
        return torch.equal(got, want)
    same_infinities = torch.equal(got.isfinite(), want.isfinite())
    return same_infinities and _finite_norm(got - want) <= _OTHER_ROUNDING * _finite_norm(want) + floor + 1e-7


def _finite_norm(tensor: Tensor) -> float:
    return tensor.double().nan_to_num(0.0, 0.0, 0.0).norm().item() if tensor.is_floating_point() else 0.0
