"""Hazards are things that a replay of a CUDA graph would not repeat, such as reading a tensor's value in Python.

Each `of_` function here returns a description of the hazard in one call, or None.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lab.compiler.dispatch import storage_of


class OnlyOnGpu(str):
    """The description of a hazard that comes from the host and the device being apart. The compiler can replay it."""


_HOST_SYNC = "a host sync"
_READS = {
    Tensor.__bool__: "a branch on a tensor's value",
    Tensor.numpy: "a trip through NumPy",
    Tensor.__array__: "a trip through NumPy",
    Tensor.__dlpack__: "a trip through DLPack",
    Tensor.tolist: f"{_HOST_SYNC} (tolist)",
    Tensor.cpu: OnlyOnGpu(f"{_HOST_SYNC} (cpu)"),
    Tensor.__repr__: f"{_HOST_SYNC} (printing a tensor)",
    **dict.fromkeys((Tensor.apply_, Tensor.map_, Tensor.map2_), "a Python function of a tensor's values"),
}
_FACTORIES = {
    getattr(torch, name)
    for name in ("arange", "empty", "eye", "full", "linspace", "logspace", "ones", "rand", "randint", "randn", "zeros")
}
# These check or size something on the host, inside the operator.
_SYNCING = {"randperm", "_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "histc"}
# These take sizes from the values of a tensor, and torch does not tag them so.
_SPLITTING = (torch.tensor_split, Tensor.tensor_split)
_PACKING = {"_pack_padded_sequence", "_pad_packed_sequence"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_SIZED_BY_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def of_call(fn: Any, args: Sequence[Any], kwargs: dict[str, Any], host_tensors: Collection[int]) -> str | None:
    """The hazard in a call of torch's Python interface, such as a tensor's method."""
    if fn in _READS:
        return _READS[fn]
    if fn in _SPLITTING and any(isinstance(each, Tensor) for each in (*args[1:], *kwargs.values())):
        return f"{_HOST_SYNC} (tensor_split at a tensor's values)"
    if fn == Tensor.data.__set__:  # type: ignore[attr-defined]
        return "storage rebound by `.data =` (use copy_)"
    if fn in _FACTORIES and kwargs.get("device") is None and "out" not in kwargs:
        return OnlyOnGpu(f"a host tensor (torch.{fn.__name__} without a device)")
    if fn is Tensor.to and any(isinstance(value, str) and value == "cpu" for value in (*args[1:], *kwargs.values())):
        return _READS[Tensor.cpu]
    if fn in (Tensor.to, Tensor.type_as) and id(args[0]) in host_tensors:
        return OnlyOnGpu("a host tensor (an attribute that is not a registered buffer)")
    if fn in (Tensor.__getitem__, Tensor.__setitem__) and _has_index(args[1], (list, np.ndarray)):
        return OnlyOnGpu("a host tensor (indexing by a list or an array)")
    return None


def is_excused(fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this call's operators look like hazards on a CPU, but are none on a GPU."""
    if fn is torch.nn.functional.one_hot:  # it checks its range on a CPU only
        classes = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
        return not isinstance(classes, Tensor) and classes != -1
    fills = fn is Tensor.__setitem__ and isinstance(args[2], (int, float))
    return fills and not _has_index(args[1], (Tensor, list, np.ndarray))


def of_unseen_tensors(args: Sequence[Any], kwargs: dict[str, Any], seen: Collection[int]) -> str | None:
    """For a call that has made a tensor from Python data. `seen` are the storages that its operators were given.

    Torch reads a tensor inside a list without any operator, as in `torch.tensor([a, b])` or `x[:, [i, j]]`.
    """
    pending = [each for each in (*args, *kwargs.values()) if not isinstance(each, Tensor)]
    while pending:
        if isinstance(item := pending.pop(), Tensor):
            if storage_of(item) not in seen:
                return f"{_HOST_SYNC} (a tensor made from a list of tensors; use torch.stack)"
        elif isinstance(item, Sequence) and not isinstance(item, (str, bytes, range)):
            pending += item
    return None


def of_nested(op: Any, tensors: list[Tensor]) -> str | None:
    """A nested tensor's shapes depend on values. Torch's transformers make one from a padding mask."""
    return "a nested tensor" if op.name().startswith("aten::_nested") or any(x.is_nested for x in tensors) else None


def of_operator(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], inputs: list[Tensor], device: torch.device
) -> str | None:
    """The hazard in the arguments of one of torch's operators."""
    name = op.overloadpacket.__name__
    if name == "lift_fresh":
        return OnlyOnGpu("a host tensor (made from Python or NumPy data)")
    if name == "_local_scalar_dense":
        return f"{_HOST_SYNC} (reading a tensor's value)"
    if name in _INDEXING:
        masked = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        if masked:  # assigning through a mask leaves every shape as it is
            return (str if name == "index" else OnlyOnGpu)(f"{_HOST_SYNC} (indexing by a mask)")
    elif name in _PACKING or (_SIZED_BY_DATA.intersection(op.tags) and kwargs.get("output_size") is None):
        return f"{_HOST_SYNC} ({name})"
    elif name in _SYNCING:
        return OnlyOnGpu(f"{_HOST_SYNC} ({name})")
    if (
        name.rstrip("_") in ("masked_fill", "index_fill")
        and isinstance(args[-1], Tensor)
        and args[-1].device.type == device.type
    ):
        return OnlyOnGpu(f"{_HOST_SYNC} ({name} with a tensor for its value; use torch.where)")
    if name == "normal" and len(args) > 1 and isinstance(args[1], Tensor):
        return OnlyOnGpu(f"{_HOST_SYNC} (normal with a tensor for std; use rsample)")
    if any(tensor.layout != torch.strided for tensor in inputs):
        return "a sparse tensor"
    if name == "copy_" and all(tensor.device.type == device.type or tensor.is_pinned() for tensor in inputs):
        blocking = not (args[2] if len(args) > 2 else kwargs.get("non_blocking", False))
        return f"{_HOST_SYNC} (a blocking copy)" if blocking and args[0].device != args[1].device else None
    if any(tensor.device.type != device.type and (tensor.ndim or name == "copy_") for tensor in inputs):
        return "a host tensor"
    return None


def of_results(op: Any, inputs: list[Tensor], results: list[Tensor], device: torch.device) -> str | None:
    """The hazard that shows only in an operator's results."""
    if any(tensor.layout != torch.strided for tensor in results):
        return "a sparse tensor"
    if op.overloadpacket.__name__ == "_to_copy" and results and results[0].device.type != inputs[0].device.type:
        return "a copy between the host and the device"
    drawn = torch.Tag.nondeterministic_seeded in op.tags
    if drawn and results and all(tensor.device.type != device.type for tensor in results):
        return "a host tensor (random numbers)"
    return None


def _has_index(index: Any, kinds: tuple[type, ...]) -> bool:
    return any(isinstance(part, kinds) for part in (index if isinstance(index, tuple) else (index,)))
