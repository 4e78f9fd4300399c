"""Runs a function while noting each torch operator, in order to find hazards, undo the run, compare it or replay it."""

import sys
from collections.abc import Callable, Collection
from contextlib import nullcontext
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ppo_lab.capture import hazards
from ppo_lab.compiler.dispatch import RunOp, arguments_in, new_tensors, place_of, storage_of, tensors_in, written_by
from ppo_lab.users_code import is_users_file

aten = torch.ops.aten
# What these give changes from call to call, and is no tensor that a graph could read again. Our own code uses them too.
_HIDDEN_STATE = {Tensor.grad.__get__, Tensor._version.__get__}  # type: ignore[attr-defined, union-attr]


class Target(NamedTuple):
    """A tensor that existed before the function ran, and that the function writes to."""

    tensor: Tensor
    rows: tuple[int, Tensor] | None
    """A dimension and an index, if only those entries are written. A rollout's storage is too large to copy whole."""
    is_read: bool
    """Whether the function may depend on what it held before."""

    def copy(self) -> "Copy":
        """What the next call will overwrite."""
        if self.rows is None:
            return Copy(self.tensor, self.tensor.clone(), None)
        return Copy(self.tensor, self.tensor.index_select(*self.rows), (self.rows[0], self.rows[1].clone()))


class Copy(NamedTuple):
    """The contents of a `Target` before one call."""

    tensor: Tensor
    saved: Tensor
    rows: tuple[int, Tensor] | None

    def contents(self) -> Tensor:
        """A copy of what those entries hold now."""
        return self.tensor.clone() if self.rows is None else self.tensor.index_select(*self.rows)

    def undo(self) -> None:
        if self.rows is None:
            self.tensor.copy_(self.saved)
        else:
            self.tensor.index_copy_(*self.rows, self.saved)


class OpTracer(TorchDispatchMode):
    """Notes the operators that this thread runs inside `run`, with their hazards and the tensors that they write."""

    def __init__(
        self,
        device: torch.device,
        generators: Collection[torch.Generator] = (),
        run_op: RunOp | None = None,
        host_tensors: Collection[int] = (),
        for_gpu: bool = True,
        read_only: Collection[Tensor] = (),
    ) -> None:
        """`run_op` runs each operator in the tracer's place, in order to record it for a replay.

        `host_tensors` are the ids of the tensors that would stay on the host if the device were a GPU. Without
        `for_gpu`, what is a hazard only there is allowed. `read_only` tensors may only be copied into each other.
        """
        super().__init__()
        self.device = device
        self._generators = {generator._cdata for generator in generators}  # type: ignore[attr-defined]
        self.host_tensors = host_tensors
        self.hazards: list[str] = []
        self.frozen: list[tuple[Any, ...]] = []
        """For each operator, what a graph would freeze: Python values, shapes, and addresses in `outside`."""
        self.places: list[str] = []
        self.outside: dict[int, Tensor] = {}
        """The tensors that the function used and did not make itself, by storage."""
        self.targets: list[Target] = []
        self.writes: list[Copy] = []
        """What each of those held before this run."""
        self.draws = False
        """Whether it has drawn random numbers."""
        self.dtypes: set[torch.dtype] = set()
        self.result_bytes: list[int] = []
        """The size of each tensor that it has made."""
        self.custom_operators: set[Any] = set()
        """The operators that are not torch's own. The tracer sees their arguments, but not what they do."""
        self.excused = False
        self._run_op, self._for_gpu = run_op, for_gpu
        self.given: set[int] = set()
        """The storages that operators have been given, since `_FunctionTracer` last cleared it."""
        self.lifts = 0
        """How many tensors it has made from Python data."""
        self._read_only = set(map(storage_of, read_only))
        self._own: set[int] = set()
        self._written: set[int] = set()
        self._saved_whole: set[tuple[Any, ...]] = set()

    @property
    def hazard(self) -> str | None:
        return self.hazards[0] if self.hazards else None

    def run(self, fn: Callable[[], Any], sees_calls: bool = True) -> Any:
        """Without `sees_calls` it misses some hazards, and torch's layers cannot tell that they are traced."""
        with _FunctionTracer(self) if sees_calls else nullcontext(), self:
            return fn()

    def undo(self) -> None:
        for write in reversed(self.writes):
            write.undo()

    def flag(self, hazard: str | None) -> None:
        if hazard is not None and (self._for_gpu or not isinstance(hazard, hazards.OnlyOnGpu)):
            self.hazards.append(f"{hazard} at {current_place()}")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if op.namespace not in ("aten", "prim", "prims"):
            self.custom_operators.add(op)
        inputs = tensors_in((args, kwargs))
        if (nested := hazards.of_nested(op, inputs)) is not None:  # it has no shape to note
            self.flag(nested)
            return op(*args, **kwargs)
        storages = set(map(storage_of, inputs))
        self.given |= storages
        self.draws |= torch.Tag.nondeterministic_seeded in op.tags
        for tensor in written_by(op, args, kwargs):
            self._save(op, args, tensor)
            if storage_of(tensor) in self._read_only and not (op is aten.copy_.default and storages <= self._read_only):
                self.flag("an edit of the observations in place")
        if not self.excused:
            self.flag(hazards.of_operator(op, args, kwargs, inputs, self.device))
        if kwargs.get("generator") is not None and kwargs["generator"]._cdata not in self._generators:
            self.flag("a random generator other than the default")
        if op is aten.lift_fresh.default:
            self.lifts += 1
            self._own.add(storage_of(args[0]))
            self.frozen.append(
                (op, args[0].shape, args[0].dtype, bytes(args[0].reshape(-1).cpu().clone().view(torch.uint8).numpy()))
            )
        else:
            self.frozen.append((op, *map(self._describe, arguments_in((args, kwargs)))))
        self.places.append(current_place())

        output = op(*args, **kwargs) if self._run_op is None else self._run_op(op, args, kwargs)
        results = list(new_tensors(output, inputs).values())
        self._own.update(map(storage_of, results))
        self.dtypes.update(result.dtype for result in results)
        self.result_bytes += [result.numel() * result.itemsize for result in results]
        if not self.excused:
            self.flag(hazards.of_results(op, inputs, results, self.device))
        return output

    def _describe(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return getattr(value, "_cdata", None) or repr(value)  # a generator or a storage, by identity
        if storage_of(value) in self._own:
            return value.shape, value.dtype
        self.outside.setdefault(storage_of(value), value.detach())
        by_value = value.device.type != self.device.type and value.ndim == 0  # a kernel gets a host scalar by value
        return value.shape, value.dtype, value.stride(), repr(value.item()) if by_value else place_of(value)

    def _save(self, op: Any, args: Any, tensor: Tensor) -> None:
        key = (storage := storage_of(tensor)), tensor.storage_offset(), tensor.shape, tensor.stride()
        if storage in self._own or key in self._saved_whole:
            return
        rows = None
        if op is aten.index_copy_.default and storage_of(args[2]) not in self._own | self._written:
            rows = args[1], args[2].detach()  # so the index is known before a call
        else:
            self._saved_whole.add(key)
        is_read = storage in self.outside or op not in (aten.copy_.default, aten.index_copy_.default)
        self._written.add(storage)
        self.targets.append(Target(tensor.detach(), rows, is_read))
        self.writes.append(self.targets[-1].copy())


class _FunctionTracer(TorchFunctionMode):
    """Sees the calls that never reach an operator, such as `.numpy()` and, on a CPU, `.cpu()`."""

    def __init__(self, tracer: OpTracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, kwargs = self._tracer, kwargs or {}
        tracer.flag(hazards.of_call(fn, args, kwargs, tracer.host_tensors))
        if fn in _HIDDEN_STATE and is_users_file(sys._getframe(1).f_code.co_filename):
            tracer.flag("reading a tensor's `grad` or `_version`")
        tracer.excused = hazards.is_excused(fn, args, kwargs)
        lifts, tracer.given = tracer.lifts, set()
        try:
            return fn(*args, **kwargs)
        finally:
            tracer.excused = False
            if tracer.lifts > lifts:
                tracer.flag(hazards.of_unseen_tensors(args, kwargs, tracer.given))


def current_place() -> str:
    """The user's innermost line inside the traced function, as file:line. If there is none, a library's line."""
    frame: FrameType | None = sys._getframe()
    fallback = None
    while frame is not None and frame.f_code is not OpTracer.run.__code__:
        filename = frame.f_code.co_filename
        if is_users_file(filename):
            return f"{filename}:{frame.f_lineno}"
        if fallback is None and filename != __file__ and not any(part in filename for part in _TORCH_INTERNALS):
            fallback = f"{filename}:{frame.f_lineno}"
        frame = frame.f_back
    return fallback or "the backward pass"


_TORCH_INTERNALS = ("_dynamo", "_compile.py", "overrides.py", "_ops.py", "_tensor.py")
