"""A tree is an array or a tensor, or a dict or tuple of them, as observations are. These helpers treat all alike."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

from gymnasium import spaces

Tree = Any
# The key under which acting returns the `lstm_states` for the next step.
NEXT_STATES = "next_lstm_states"


class Inputs(NamedTuple):
    """What the networks are given where observations are not enough. It is a tree too, and each leaf is (n, ...).

    The fields are named as in the rollout buffer. One that the model does not use is None.
    """

    observations: Tree
    action_masks: Any = None
    lstm_states: Any = None
    """From before this step, and before any reset."""
    episode_starts: Any = None

    @classmethod
    def of(cls, tree: Tree) -> "Inputs":
        """Wrap bare observations."""
        return tree if type(tree) is cls else cls(tree)


def tree_map(fn: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `fn` to each leaf of `tree`, together with the matching leaves of `others`."""
    if isinstance(tree, dict):
        return {key: fn(leaf, *(other[key] for other in others)) for key, leaf in tree.items()}
    if type(tree) is Inputs:
        return Inputs(*[None if each[0] is None else tree_map(fn, *each) for each in zip(tree, *others, strict=True)])
    return tuple(map(fn, tree, *others)) if type(tree) is tuple else fn(tree, *others)


def leaves(tree: Tree) -> list[Any]:
    if type(tree) is Inputs:
        return [leaf for part in tree if part is not None for leaf in leaves(part)]
    return list(tree.values()) if isinstance(tree, dict) else list(tree) if type(tree) is tuple else [tree]


def space_tree(space: spaces.Space[Any]) -> Tree:
    """A `Dict` space as a dict of its parts, to go with its observations. Any other space is a single leaf."""
    return dict(space.spaces) if isinstance(space, spaces.Dict) else space


def length(tree: Tree) -> int:
    """The size of the first axis."""
    return leaves(tree)[0].shape[0]


def take(tree: Tree, index: Any) -> Tree:
    return tree_map(itemgetter(index), tree)


def select(mask: Any, chosen: Tree, others: Tree) -> Tree:
    """For (n, ...) tensors: the entries of `chosen` where the (n,) mask is set, and those of `others` elsewhere."""
    return tree_map(lambda old, new: new.where(mask.view(-1, *[1] * (old.ndim - 1)), old), others, chosen)


def quick_view(tensor: Any) -> Any:
    """On a CPU, the NumPy array over a tensor, whose small operations are several times quicker. Else it as it is."""
    return tensor.numpy() if getattr(tensor, "is_cpu", False) else tensor


def to_numpy(tree: Tree) -> Tree:
    """Copy tensors to new NumPy arrays."""
    return tree_map(lambda leaf: leaf.to("cpu", copy=True).numpy(), tree)
