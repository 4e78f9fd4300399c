"""Runs a function while noting each torch operator, in order to find hazards, undo the run, compare it or replay it."""

import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ppo_lab.capture import hazards
from ppo_lab.compiler.dispatch import RunOp, arguments_in, new_tensors, place_of, storage_of, tensors_in, written_by
from ppo_lab.users_code import is_users_file


class Write(NamedTuple):
    """A tensor that existed before the function ran and that the function wrote to, with its earlier contents."""

    target: Tensor
    saved: Tensor
    rows: tuple[int, Tensor] | None = None
    """A dimension and an index, if only those entries were written. A rollout's storage is too large to copy whole."""

    def contents(self) -> Tensor:
        return self.target if self.rows is None else self.target.index_select(*self.rows)

    def undo(self) -> None:
        if self.rows is None:
            self.target.copy_(self.saved)
        else:
            self.target.index_copy_(*self.rows, self.saved)


class OpTracer(TorchDispatchMode):
    """Notes the operators that this thread runs inside `run`, with their hazards and the tensors that they write."""

    def __init__(
        self,
        device: torch.device,
        generators: Collection[torch.Generator] = (),
        run_op: RunOp | None = None,
        host_tensors: Collection[int] = (),
        for_gpu: bool = True,
    ) -> None:
        """`run_op` runs each operator in the tracer's place, in order to record it for a replay.

        `host_tensors` are the ids of the tensors that would stay on the host if the device were a GPU. Without
        `for_gpu`, what is a hazard only there is allowed.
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
        self.writes: list[Write] = []
        self.custom_operators: set[Any] = set()
        """The operators that are not torch's own. The tracer sees their arguments, but not what they do."""
        self.excused = False
        self._run_op, self._for_gpu = run_op, for_gpu
        self._own: set[int] = set()
        self._saved_whole: set[tuple[Any, ...]] = set()

    @property
    def hazard(self) -> str | None:
        return self.hazards[0] if self.hazards else None

    def run(self, fn: Callable[[], Any]) -> Any:
        with _FunctionTracer(self), self:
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
        if not self.excused:
            self.flag(hazards.of_operator(op, args, kwargs, inputs, self.device))
        if kwargs.get("generator") is not None and kwargs["generator"]._cdata not in self._generators:
            self.flag("a random generator other than the default")
        if op is torch.ops.aten.lift_fresh.default:
            self._own.add(storage_of(args[0]))
            self.frozen.append(
                (op, args[0].shape, args[0].dtype, bytes(args[0].reshape(-1).cpu().clone().view(torch.uint8).numpy()))
            )
        else:
            self.frozen.append((op, *map(self._describe, arguments_in((args, kwargs)))))
        self.places.append(current_place())
        for tensor in written_by(op, args, kwargs):
            self._save(tensor, args[1:3] if op is torch.ops.aten.index_copy_.default else None)

        output = op(*args, **kwargs) if self._run_op is None else self._run_op(op, args, kwargs)
        results = list(new_tensors(output, inputs).values())
        self._own.update(map(storage_of, results))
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

    def _save(self, tensor: Tensor, rows: tuple[int, Tensor] | None) -> None:
        key, target = (storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()), tensor.detach()
        if key[0] in self._own or key in self._saved_whole:
            return
        if rows is None:
            self._saved_whole.add(key)
            self.writes.append(Write(target, target.clone()))
        else:
            self.writes.append(Write(target, target.index_select(*rows), (rows[0], rows[1].clone())))


class _FunctionTracer(TorchFunctionMode):
    """Sees the calls that never reach an operator, such as `.numpy()` and, on a CPU, `.cpu()`."""

    def __init__(self, tracer: OpTracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, kwargs = self._tracer, kwargs or {}
        tracer.flag(hazards.of_call(fn, args, kwargs, tracer.host_tensors))
        tracer.excused = hazards.is_excused(fn, args, kwargs)
        try:
            return fn(*args, **kwargs)
        finally:
            tracer.excused = False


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
