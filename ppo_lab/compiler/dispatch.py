"""What one call of a torch operator reads, writes and makes, as a dispatch mode sees it."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

RunOp = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""Runs an operator on its arguments and keywords."""


def arguments_in(tree: Any) -> Iterator[Any]:
    """The leaves of an operator's arguments or results. Torch's function for any kind of tree is much slower."""
    for item in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, (list, tuple)) else (tree,):
        if isinstance(item, (list, tuple, dict)):
            yield from arguments_in(item)
        else:
            yield item


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in arguments_in(tree) if isinstance(leaf, Tensor)]


def new_tensors(output: Any, inputs: list[Tensor]) -> dict[int, Tensor]:
    """Those of an operator's results that are not views of its inputs, by their position among all."""
    taken = set(map(storage_of, inputs))
    return {index: tensor for index, tensor in enumerate(tensors_in(output)) if storage_of(tensor) not in taken}


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def place_of(tensor: Tensor) -> object:
    """Where a graph finds a tensor. On a CPU that is in its storage, even after a move to shared memory."""
    return (tensor.untyped_storage()._cdata, tensor.storage_offset()) if tensor.is_cpu else tensor.data_ptr()


@cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that an operator writes.

    Batch norm's schema omits its running statistics.
    """
    return [
        (position, argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if (argument.alias_info is not None and argument.alias_info.is_write)
        or (argument.name in ("running_mean", "running_var") and "backward" not in op.name())
    ]


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments whose values an operator changes."""
    if torch.Tag.inplace_view in op.tags:
        return []
    return tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in _written_arguments(op)])
