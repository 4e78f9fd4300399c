"""One captured function."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch._library.custom_ops import _maybe_get_opdef

from ppo_lab.capture.audit import audit, first_difference, one_at_a_time, out_of_memory, trace, trial_of
from ppo_lab.capture.backend import Backend, Capturable
from ppo_lab.capture.comparison import Comparison
from ppo_lab.capture.guard import Guard
from ppo_lab.capture.schedule import CheckSchedule
from ppo_lab.capture.search import Scope
from ppo_lab.capture.trial import Trial
from ppo_lab.errors import Disagreement, UnsupportedError, describe


class Graph:
    """A function that was audited, captured, and compared with plain torch.

    Call `replay` to run it again, and read its results in `outputs`. Call `check` whenever `schedule` says so. The runs
    in the constructor and in `check` are undone, so weights, other tensors and random generators end as they began.
    """

    def __init__(self, capturable: Capturable, backend: Backend, pool: str) -> None:
        self._capturable = capturable
        self._backend = backend
        self.runs_users_code = bool(capturable.scope.methods)
        self.schedule = CheckSchedule(capturable.scope)
        with one_at_a_time:
            trial = trial_of(capturable, backend)
            # The tracer holds on to every tensor that the graph points to, so a replay never touches freed memory.
            self._tracer = audit(capturable, backend, trial)
            self._tracer.writes.clear()
            try:
                prepared = backend.prepare(capturable, self._tracer)
                with trial, capturable.context():
                    self.recording = backend.capture(prepared, pool)
                self._comparison(trial).require_agreement()
            except torch.OutOfMemoryError as error:
                raise UnsupportedError(out_of_memory(error)) from error
            except UnsupportedError:
                raise
            except Exception as error:
                # A CUDA error goes on with general advice on debugging.
                raise UnsupportedError(f"the capture failed: {describe(error, first_line_only=True)}") from error
        self._replay, self.outputs, calls_torch, checks_indices, program, _ = self.recording
        self._guard_reads()
        # Only the user's code can recover from an error, so only then is it worth preparing to undo a replay.
        undoes = self.runs_users_code and (calls_torch or (checks_indices and self.reads.may_catch))
        self._overwritten = [target for target in self._tracer.targets if undoes and target.is_read]
        self._generators = [torch.default_generator, *capturable.generators] if undoes and self._tracer.draws else []
        self.program: Any = None if undoes else program
        """What a `Series` can run in place of many calls of `replay`, or None. Pass its errors to `blame`."""
        self._operator_reads = {op: self._guard_operator(op) for op in self._tracer.custom_operators}
        for op, reads in self._operator_reads.items():  # on a CPU, each replay runs the operator's own code
            if reads.outside_state and backend.for_gpu and capturable.must_be_comparable:
                raise UnsupportedError(
                    f"the operator {op.name()} uses {reads.outside_state}, which a graph would freeze"
                )
        self.settings = Guard.of_value(capturable.settings)
        """Guards `Capturable.settings`. After a change, the graph must be captured again."""

    def replay(self, *at_pause: Callable[[], None]) -> None:
        """If it fails, it is undone. It then raises plain torch's error, or `Disagreement` if that has none."""
        copies = [target.copy() for target in self._overwritten] if self._overwritten else ()
        states = [generator.get_state() for generator in self._generators] if self._generators else ()
        try:
            self._replay(*at_pause)
        except Exception as error:
            for copy in reversed(copies):
                copy.undo()
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)
            raise self.blame(error) from error

    def check(self) -> None:
        """Raise `Disagreement` unless a replay would now do what plain torch does.

        It overwrites `outputs` and any `grad`. The audit has shown that only tensors and generators need undoing.
        """
        with one_at_a_time:
            generators, device = self._capturable.generators, self._backend.device
            draws = (
                Trial(Scope(), device, (), generators, own_draws=True, reads=self.reads) if self._tracer.draws else None
            )
            try:
                self._comparison(draws or nullcontext()).require_agreement()
            except torch.OutOfMemoryError as error:
                raise Disagreement(f"a replay could not be checked, since {out_of_memory(error)}") from error
            except Disagreement:
                raise
            except Exception as error:  # if plain torch fails too, it is left to the real call to raise that
                if isinstance(blamed := self.blame(error), Disagreement):
                    raise blamed from error

    def blame(self, error: Exception) -> Exception:
        """What to raise for an error in a replay.

        Plain torch may run a handler that no trace has seen, so all that the code can change is put back.
        """
        with one_at_a_time:
            reads = Guard.of_code(self._capturable.scope, self._backend.device)
            try:
                return self._comparison(trial_of(self._capturable, self._backend)).blame(error)
            finally:
                reads.restore()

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
        if (place := first_difference(self._tracer, again)) is None and not self.reads.incomparable:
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

    def _comparison(self, trial: AbstractContextManager[Any]) -> Comparison:
        return Comparison(self._capturable, self.recording, self._backend, self._tracer, trial)
