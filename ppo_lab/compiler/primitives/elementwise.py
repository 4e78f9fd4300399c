"""Elementwise kernels over (rows, columns), each generated from one line of arithmetic.

A vector kernel needs each operand's columns to be contiguous, or for an input, all the same number. A scalar kernel
takes any strides.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ppo_lab.compiler.primitives import functions
from ppo_lab.compiler.primitives.table import COLUMN_STRIDE, COLUMNS, ROW_STRIDE, ROWS
from ppo_lab.compiler.primitives.vectors import I64, ITEM_BYTES, LANES, TYPES, Kernel, Value, Variable, where

FLOATS = ("float32", "float64")
NUMBERS = (*FLOATS, "int64")


class Elementwise(NamedTuple):
    """One kernel: its formula, and the dtypes of its result and then of its inputs."""

    formula: Callable[..., Value]
    dtypes: tuple[str, ...]
    is_scalar: bool = False

    def generate(self, kernel: Kernel) -> None:
        count = len(self.dtypes)
        starts, row_strides = kernel.addresses(count), kernel.strides(ROW_STRIDE, count)
        strides, columns = kernel.strides(COLUMN_STRIDE, count), kernel.size(COLUMNS)
        with kernel.loop(kernel.size(ROWS)) as row:
            at = [start + row * stride for start, stride in zip(starts, row_strides, strict=True)]
            if self.is_scalar:
                with kernel.loop(columns) as column:
                    self._step(kernel, at, strides, column, None)
                return
            for index in range(1, count):  # an input that is one number is read from a vector of its copies
                copies = Variable(kernel.load(at[index], self.dtypes[index]).splat(LANES))
                at[index] = where(strides[index] == 0, copies.address, at[index])
            whole = columns & -LANES
            with kernel.loop(whole, LANES) as column:
                self._step(kernel, at, strides, column, LANES)
            with kernel.when(whole < columns):
                self._step(kernel, at, strides, whole, LANES, kernel.first_lanes(columns - whole))

    def _step(
        self, kernel: Kernel, at: list[Value], strides: list[Value], column: Value, lanes: int | None, mask: Any = None
    ) -> None:
        out, *inputs = (start + column * stride for start, stride in zip(at, strides, strict=True))
        loaded = (kernel.load(each, dtype, lanes, mask) for each, dtype in zip(inputs, self.dtypes[1:], strict=True))
        result = self.formula(*loaded)
        kernel.store(out, result.converted("zext", TYPES["bool"]) if self.dtypes[0] == "bool" else result, mask)


def maximum(a: Value, b: Value) -> Value:
    """As in torch, a NaN wins."""
    return where((a > b) | (a != a), a, b)


def minimum(a: Value, b: Value) -> Value:
    return where((a < b) | (a != a), a, b)


def _remainder(a: Value, b: Value) -> Value:
    """It has the divisor's sign, as in Python."""
    rest = a % b
    return where((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _cast(source: str, target: str) -> Callable[[Value], Value]:
    def cast(x: Value) -> Value:
        if target == "bool":
            return x != 0
        if source in FLOATS and target in FLOATS:
            return x.converted("fpext" if target == "float64" else "fptrunc", TYPES[target])
        if target in FLOATS:
            return x.converted("sitofp" if ITEM_BYTES[source] > 1 else "uitofp", TYPES[target])
        x = x.converted("fptosi" if source in FLOATS else "sext" if ITEM_BYTES[source] > 1 else "zext", I64)
        return x.converted("trunc", TYPES[target])

    return cast


def _from_c_library(name: str, dtype: str) -> Callable[..., Value]:
    return lambda x, *others: x.call(name + "f" * (dtype == "float32"), *others)


def _from_llvm(name: str) -> Callable[[Value], Value]:
    return lambda x: x.intrinsic(name)


def _all() -> Iterator[tuple[str, Elementwise]]:
    for dtype in NUMBERS:
        for name in ("add", "sub", "mul"):
            yield name, Elementwise(getattr(operator, name), (dtype,) * 3)
        for name in ("lt", "le", "eq", "ne"):
            yield name, Elementwise(getattr(operator, name), ("bool", dtype, dtype))
        yield "maximum", Elementwise(maximum, (dtype,) * 3)
        yield "minimum", Elementwise(minimum, (dtype,) * 3)
        yield "neg", Elementwise(operator.neg, (dtype,) * 2)
        yield "abs", Elementwise(abs, (dtype,) * 2)
        yield "times_plus", Elementwise(Value.times_plus, (dtype,) * 4)
        yield "where", Elementwise(lambda chosen, a, b: where(chosen != 0, a, b), (dtype, "bool", dtype, dtype))
        yield "remainder", Elementwise(_remainder, (dtype,) * 3, is_scalar=True)
    yield "floor_divide", Elementwise(lambda a, b: (a - _remainder(a, b)) / b, ("int64",) * 3, is_scalar=True)
    for name in ("and", "or", "xor"):
        yield name, Elementwise(getattr(operator, f"__{name}__"), ("bool",) * 3)

    for dtype in FLOATS:
        yield "div", Elementwise(operator.truediv, (dtype,) * 3)
        for name, in_llvm in {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "round": "roundeven"}.items():
            yield name, Elementwise(_from_llvm(in_llvm), (dtype,) * 2)
        for name, inputs in {"sin": 1, "cos": 1, "pow": 2, "atan2": 2}.items():
            yield name, Elementwise(_from_c_library(name, dtype), (dtype,) * (1 + inputs), is_scalar=True)
    for name in ("exp", "expm1", "log", "log1p", "tanh", "erf"):
        yield name, Elementwise(getattr(functions, name), ("float32",) * 2)
        yield name, Elementwise(_from_c_library(name, "float64"), ("float64",) * 2, is_scalar=True)
    yield "sigmoid", Elementwise(functions.sigmoid, ("float32",) * 2)
    yield "elu", Elementwise(lambda x: where(x > 0, x, functions.expm1(x)), ("float32",) * 2)
    # The last steps of the commonest activations, since they are in nearly every backward pass.
    yield "elu_backward", Elementwise(lambda grad, y: where(y > 0, grad, grad * (y + 1)), ("float32",) * 3)
    yield "tanh_backward", Elementwise(lambda grad, y: grad * (-y).times_plus(y, 1), ("float32",) * 3)
    yield "threshold_backward", Elementwise(lambda grad, x, limit: where(x <= limit, 0, grad), ("float32",) * 4)

    for source in TYPES:
        yield "copy", Elementwise(lambda x: x, (source,) * 2)
        yield "strided_copy", Elementwise(lambda x: x, (source,) * 2, is_scalar=True)
        for target in TYPES.keys() - {source}:
            yield (
                f"to_{target}",
                Elementwise(_cast(source, target), (target, source), "float32" not in (source, target)),
            )


# By name and the dtype of the last input, as in "add.float32".
ELEMENTWISE = dict(sorted((f"{name}.{each.dtypes[-1]}", each) for name, each in _all()))
