"""Leaves to torch the functions whose last bit decides something, as in `(x.log() / math.log(10)).floor()`.

Our logarithms, sums and decompositions may round the other way. That is harmless, unless the result is then
rounded or compared. Behind a matrix product nothing can be done about it, and an exact tie is no longer likely.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ppo_lab.compiler.steps import Buffer, Instruction, Step, TorchCall

_JUMPING = {
    *("floor", "ceil", "round", "trunc", "frac", "floor_divide", "remainder", "fmod"),
    *("eq", "ne", "lt", "le", "gt", "ge", "sign", "sgn", "heaviside", "bucketize", "searchsorted"),
}
_INEXACT_KERNELS = {
    *("exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid", "elu", "sin", "cos", "atan2", "pow"),
    *("sum", "window_product_by_column"),  # the latter for average pooling
}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward"}


class Recorded(NamedTuple):
    """One of the function's operators, with the steps that repeat it."""

    steps: list[Step]
    reads: set[Buffer]
    writes: set[Buffer]
    is_product: bool
    jumps: bool
    """Whether the smallest change to an input can change its result by a whole step."""
    exact: TorchCall | None
    """A call that would give torch's bits, if the steps may not."""


def is_product(op: Any) -> bool:
    return op.overloadpacket.__name__ in _PRODUCTS


def jumps(op: Any, kwargs: dict[str, Any], inputs: list[Tensor], results: list[Tensor]) -> bool:
    name = op.overloadpacket.__name__.removesuffix("_")
    truncates = name in ("_to_copy", "copy") and not all(each.is_floating_point() for each in results)
    from_floats = any(each.is_floating_point() for each in inputs)
    return from_floats and (name in _JUMPING or truncates or kwargs.get("rounding_mode") is not None)


def may_round_otherwise(
    steps: Sequence[Step], inputs: list[Tensor], results: list[Tensor], was_decomposed: bool
) -> bool:
    """A sum over a whole tensor stays ours. Advantages and gradients are scaled by one, where a call would be slow."""
    if any(each.ndim for each in inputs) and not any(each.ndim for each in results):
        return False
    kernels = {re.split(r"\.|_of_each", step.kernel)[0] for step in steps if isinstance(step, Instruction)}
    return was_decomposed or not kernels.isdisjoint(_INEXACT_KERNELS)


def exact_before_jumps(operators: Sequence[Recorded]) -> list[Step]:
    """The steps of all operators, with calls of torch for the inexact ones on the way from an input to a jump."""
    blurred: set[Buffer] = set()
    is_sharp = []
    for each in operators:
        is_sharp.append(not each.is_product and blurred.isdisjoint(each.reads))
        if not is_sharp[-1]:
            blurred |= each.writes
    decisive: set[Buffer] = set()
    steps: list[Step] = []
    for each, sharp in zip(reversed(operators), reversed(is_sharp), strict=True):
        decides = sharp and not decisive.isdisjoint(each.writes)
        if decides or (sharp and each.jumps):
            decisive |= each.reads
        steps += [each.exact] if decides and each.exact is not None else reversed(each.steps)
    return steps[::-1]
