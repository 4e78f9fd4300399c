"""Torch's operators that map straight to primitive kernels.

A rule takes the `Emitter`, the operator's result, and the operator's own arguments. It also serves the forms that work
in place or take `out=`. It raises `NoKernel` for a call that it cannot express.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ppo_lab.compiler.emitter import Emitter, Loop, NoKernel

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
"""By the operator's name, without a trailing underscore."""


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


# Elementwise operators


def _widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype that the kernels compute in. Narrow integers wrap around in the same way when they are stored."""
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.int64


def _apply(code: Emitter, name: str, out: Tensor, inputs: Sequence[Any], dtype: torch.dtype, *first: Tensor) -> None:
    """Convert the inputs to `dtype`, and apply a kernel. Any `first` inputs are passed as they are."""
    wide = _widened(dtype)
    result = out if out.dtype == wide else code.empty(out.shape, wide)
    code.elementwise(name, result, *first, *(code.cast(code.cast(each, dtype), wide) for each in inputs))
    if result is not out:
        code.copy(out, result)


def _arithmetic(name: str, code: Emitter, out: Tensor, *inputs: Any) -> None:
    """The inputs' common dtype may be wider than the result's in place, and is an integer for `exp` of an integer."""
    common = torch.result_type(*inputs) if len(inputs) == 2 else out.dtype
    _apply(code, name, out, inputs, torch.promote_types(common, out.dtype) if common.is_floating_point else out.dtype)


for _name in (
    *("maximum", "minimum", "neg", "abs", "sqrt", "floor", "ceil", "sin", "cos", "atan2"),
    *("exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid", "tanh_backward", "threshold_backward"),
):
    RULES[_name] = partial(_arithmetic, _name)


@rule("elu")
def _elu(code: Emitter, out: Tensor, x: Tensor, *scales: Any) -> None:
    if any(scale != 1 for scale in scales):
        raise NoKernel
    _arithmetic("elu", code, out, x)


@rule("elu_backward")
def _elu_backward(code: Emitter, out: Tensor, grad: Tensor, *rest: Any) -> None:
    """Below 0, the derivative is the result plus 1. That is computed again here, and `simplify.py` drops the repeat."""
    *scales, is_result, saved = rest
    if any(scale != 1 for scale in scales):
        raise NoKernel
    if not is_result:
        _elu(code, result := code.intermediate(torch.empty_like(saved)), saved)
        saved = result
    _arithmetic("elu_backward", code, out, grad, saved)


@rule("add")
def _add(code: Emitter, out: Tensor, a: Tensor, b: Any, alpha: Any = 1) -> None:
    if alpha == 1:
        return _arithmetic("add", code, out, a, b)
    _apply(code, "times_plus", out, (b, alpha, a), torch.result_type(a, b))


@rule("sub")
def _sub(code: Emitter, out: Tensor, a: Any, b: Any, alpha: Any = 1) -> None:
    _arithmetic("sub", code, out, a, b) if alpha == 1 else _add(code, out, a, b, -alpha)


@rule("rsub")
def _rsub(code: Emitter, out: Tensor, a: Tensor, b: Any, alpha: Any = 1) -> None:
    _sub(code, out, b, a, alpha)


@rule("mul")
def _mul(code: Emitter, out: Tensor, a: Any, b: Any) -> None:
    """Decompositions often multiply by a setting that is 1."""
    if isinstance(b, (int, float)) and b == 1 and isinstance(a, Tensor):
        code.copy(out, a)
    else:
        _arithmetic("mul", code, out, a, b)


@rule("div")
def _div(code: Emitter, out: Tensor, a: Tensor, b: Any, rounding_mode: str | None = None) -> None:
    if rounding_mode == "trunc":
        raise NoKernel
    _arithmetic("div", code, out, a, b) if rounding_mode is None else _divide_whole("floor_divide", code, out, a, b)


def _divide_whole(name: str, code: Emitter, out: Tensor, a: Any, b: Any) -> None:
    """An integer divisor must be a known positive number, since the processor traps on some others."""
    if not out.is_floating_point() and not (isinstance(b, int) and 0 < b <= torch.iinfo(out.dtype).max):
        raise NoKernel
    _arithmetic(name, code, out, a, b)


RULES.update({name: partial(_divide_whole, name) for name in ("remainder", "floor_divide")})


@rule("reciprocal")
def _reciprocal(code: Emitter, out: Tensor, x: Tensor) -> None:
    _apply(code, "div", out, (1, x), out.dtype)


@rule("rsqrt")
def _rsqrt(code: Emitter, out: Tensor, x: Tensor) -> None:
    _reciprocal(code, out, code.elementwise("sqrt", code.empty(x.shape, out.dtype), code.cast(x, out.dtype)))


@rule("pow")
def _pow(code: Emitter, out: Tensor, x: Any, exponent: Any) -> None:
    """Like torch, it has shortcuts for common exponents."""
    known = None if isinstance(exponent, Tensor) else exponent
    if known in (2, 3, -2):
        x = code.cast(x, out.dtype)
        square = out if known == 2 else code.empty(x.shape, out.dtype)
        _arithmetic("mul", code, square, x, x)
        if known != 2:
            _arithmetic("mul", code, out, square, x) if known == 3 else _reciprocal(code, out, square)
    elif known in (1, 0.5, -0.5, -1):
        RULES[{1: "clone", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}[known]](code, out, x)
    else:
        _arithmetic("pow", code, out, x, exponent)


@rule("round")
def _round(code: Emitter, out: Tensor, x: Tensor, decimals: int = 0) -> None:
    if decimals:
        raise NoKernel
    _arithmetic("round", code, out, x)


@rule("clamp", "clamp_min")
def _clamp(code: Emitter, out: Tensor, x: Tensor, low: Any = None, high: Any = None) -> None:
    if low is None or high is None:
        return _apply(code, "minimum" if low is None else "maximum", out, (x, high if low is None else low), out.dtype)
    raised = code.empty(out.shape, out.dtype)
    _clamp(code, raised, x, low)
    _clamp(code, out, raised, None, high)


RULES["clamp_max"] = lambda code, out, x, high: _clamp(code, out, x, None, high)
RULES["relu"] = lambda code, out, x: _clamp(code, out, x, 0)


@rule("where")
def _where(code: Emitter, out: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> None:
    _apply(code, "where", out, (a, b), out.dtype, code.cast(condition, torch.bool))


def _predicate(code: Emitter, name: str, out: Tensor, inputs: Sequence[Tensor]) -> None:
    result = code.elementwise(name, out if out.dtype == torch.bool else code.empty(out.shape, torch.bool), *inputs)
    if result is not out:
        code.copy(out, result)


def _compare(name: str, swaps: bool, code: Emitter, out: Tensor, a: Tensor, b: Any) -> None:
    dtype = torch.result_type(a, b)
    _predicate(
        code, name, out, [code.cast(code.cast(x, dtype), _widened(dtype)) for x in ((b, a) if swaps else (a, b))]
    )


def _logical(name: str, code: Emitter, out: Tensor, a: Tensor, b: Any = True) -> None:
    _predicate(code, name, out, [code.cast(each, torch.bool) for each in (a, b)])


def _bitwise(name: str, code: Emitter, out: Tensor, *inputs: Any) -> None:
    if out.dtype != torch.bool:
        raise NoKernel
    _logical(name, code, out, *inputs)


RULES.update({name: partial(_compare, name, False) for name in ("lt", "le", "eq", "ne")})
RULES.update(gt=partial(_compare, "lt", True), ge=partial(_compare, "le", True))
for _name, _kernel in {"and": "and", "or": "or", "xor": "xor", "not": "xor"}.items():  # not x is x xor True
    RULES.update({f"logical_{_name}": partial(_logical, _kernel), f"bitwise_{_name}": partial(_bitwise, _kernel)})
RULES["isnan"] = lambda code, out, x: _compare("ne", False, code, out, x, x)


# Copies and new tensors


@rule("clone", "_to_copy")
def _clone(code: Emitter, out: Tensor, source: Tensor, **_: Any) -> None:
    code.copy(out, source)


@rule("copy", "fill")
def _overwrite(code: Emitter, out: Tensor, _: Any, source: Any, *__: Any, **___: Any) -> None:
    code.copy(out, source if isinstance(source, Tensor) else code.full(source, out.dtype))


def _filled(number: Any, code: Emitter, out: Tensor, *_: Any, **__: Any) -> None:
    _overwrite(code, out, None, number)


RULES.update(dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), partial(_filled, 0)))
RULES.update(dict.fromkeys(("ones", "ones_like", "new_ones"), partial(_filled, 1)))
RULES.update(full=_overwrite, full_like=_overwrite)
RULES["new_full"] = lambda code, out, _, size, number, **__: _overwrite(code, out, None, number)
RULES["scalar_tensor"] = lambda code, out, number, **_: _overwrite(code, out, None, number)


@rule("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
def _uninitialised(*_: Any, **__: Any) -> None:
    """There is nothing to compute."""


@rule("cat")
def _cat(code: Emitter, out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> None:
    start = 0
    for part in (part for part in parts if part.numel()):
        code.copy(out.narrow(dim, start, part.shape[dim]), part)
        start += part.shape[dim]


@rule("stack")
def _stack(code: Emitter, out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> None:
    for target, part in zip(out.unbind(dim), parts, strict=True):
        code.copy(target, part)


# Reductions and products


def _with_reduced_axes(out: Tensor, x: Tensor, dims: int | Sequence[int] | None) -> Tensor:
    """A view of a reduction's result in which each reduced axis has size 1."""
    axes = {d % max(x.ndim, 1) for d in ([dims] if isinstance(dims, int) else dims or range(x.ndim))}
    return out.view([1 if axis in axes else size for axis, size in enumerate(x.shape)])


def _reduce(name: str, code: Emitter, out: Tensor, x: Tensor, dims: Any = None, *_: Any, **__: Any) -> None:
    wide = _widened(out.dtype)
    result = out if out.dtype == wide else code.empty(out.shape, wide)
    code.reduce(name, _with_reduced_axes(result, x, dims), code.cast(code.cast(x, out.dtype), wide))
    if result is not out:
        code.copy(out, result)


RULES.update({name: partial(_reduce, name) for name in ("sum", "amax", "amin")})


@rule("mean")
def _mean(code: Emitter, out: Tensor, x: Tensor, dims: Any = None, *_: Any, **__: Any) -> None:
    total = code.empty(out.shape, out.dtype)
    _reduce("sum", code, total, x, dims)
    _arithmetic("div", code, out, total, x.numel() // out.numel())


@rule("argmax")
def _argmax(code: Emitter, out: Tensor, x: Tensor, dim: int | None = None, keepdim: bool = False) -> None:
    if dim is None or x.ndim == 0:
        code.argmax(out.view(1), code.contiguous(x).view(-1), 0)
    else:
        code.argmax(_with_reduced_axes(out, x, dim), x, dim)


@rule("mm", "bmm")
def _product(code: Emitter, out: Tensor, a: Tensor, b: Tensor, start: Tensor | None = None) -> None:
    if start is not None and not isinstance(start, Tensor):  # the overload that takes the result's dtype
        raise NoKernel
    out, a, b = (each if each.ndim == 3 else each[None] for each in (out, a, b))
    code.product(out, a, b, start)


@rule("addmm", "baddbmm")
def _add_product(
    code: Emitter, out: Tensor, start: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1
) -> None:
    if (beta, alpha) != (1, 1):
        raise NoKernel
    _product(code, out, a, b, start)


# Indexing


def _along(index: Tensor, dim: int, ndim: int) -> Tensor:
    """A vector of indices as a tensor of rank `ndim` that varies along `dim`."""
    return index.view([-1 if axis == dim % max(ndim, 1) else 1 for axis in range(ndim)])


def _begin_with(code: Emitter, out: Tensor, original: Tensor) -> Tensor:
    """Unless the operator works in place, its result starts as a copy of the original."""
    return out if out is original else code.copy(out, original)


@rule("index_select")
def _index_select(code: Emitter, out: Tensor, source: Tensor, dim: int, index: Tensor) -> None:
    error = IndexError if dim % max(source.ndim, 1) == 0 or source.ndim == 1 else RuntimeError
    code.gather(out, source, dim, _along(index, dim, source.ndim), error, wraps=False)


@rule("embedding")
def _embedding(code: Emitter, out: Tensor, weight: Tensor, index: Tensor, *_: Any) -> None:
    _index_select(code, out.view(-1, weight.shape[1]), weight, 0, code.contiguous(index).view(-1))


@rule("gather")
def _gather(code: Emitter, out: Tensor, source: Tensor, dim: int, index: Tensor, **_: Any) -> None:
    code.gather(out, source, dim, index, RuntimeError, wraps=False)


def _scatter(
    adds: bool, code: Emitter, out: Tensor, x: Tensor, dim: int, index: Tensor, source: Any, **how: Any
) -> None:
    if how:
        raise NoKernel
    source = source[tuple(map(slice, index.shape))] if isinstance(source, Tensor) else code.full(source, out.dtype)
    code.scatter(_begin_with(code, out, x), source.expand(index.shape), dim, index, RuntimeError, False, adds)


RULES.update(scatter=partial(_scatter, False), scatter_add=partial(_scatter, True))


@rule("index_copy")
def _index_copy(code: Emitter, out: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    code.scatter(_begin_with(code, out, x), source, dim, _along(index, dim, x.ndim), IndexError, False, adds=False)


def _only_index(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[int, Tensor, Tensor, list[int]]:
    """For `x[:, index]` with one tensor of integers: its axis, views of x and of it, and the result's shape.

    In the views, x has as many axes in place of the indexed one as the index has.
    """
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype not in (torch.int64, torch.int32) or given[0][1].ndim == 0:
        raise NoKernel
    [(dim, index)] = given
    shape = [*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]]
    spread = x[(slice(None),) * (dim + 1) + (None,) * (index.ndim - 1)]
    spread = spread.expand([*shape[:dim], -1, *shape[dim + 1 :]])
    return dim, spread, index[(..., *[None] * (x.ndim - dim - 1))], shape


@rule("index", "_unsafe_index")
def _index(code: Emitter, out: Tensor, x: Tensor, indices: Sequence[Tensor | None]) -> None:
    dim, spread, index, _ = _only_index(x, indices)
    code.gather(out, spread, dim, index, IndexError, wraps=True)


@rule("index_put", "_unsafe_index_put", "_index_put_impl")
def _index_put(
    code: Emitter, out: Tensor, x: Tensor, indices: Any, values: Tensor, adds: bool = False, *_: Any
) -> None:
    dim, spread, index, shape = _only_index(_begin_with(code, out, x), indices)
    code.scatter(spread, values.expand(shape), dim, index, IndexError, wraps=True, adds=adds)


# The optimizer


def _adam(decoupled: bool, code: Emitter, _: None, *lists: Sequence[Tensor], lr: Any, **settings: Any) -> None:
    weights, grads, means, squares, __, counts = lists
    if settings["amsgrad"] or settings["maximize"] or settings.get("grad_scale") is not None:
        raise NoKernel
    decays = (0, settings["weight_decay"]) if decoupled else (settings["weight_decay"], 0)
    numbers = [settings["beta1"], settings["beta2"], settings["eps"], *decays]
    shared = code.cast(lr, torch.float32), code.constant(torch.tensor(numbers, dtype=torch.float64))
    for *tensors, count in zip(weights, means, squares, grads, counts, strict=True):
        if any(each.dtype != torch.float32 or not each.is_contiguous() for each in (*tensors, count)):
            raise NoKernel
        loops: list[Loop] = [(tensors[0].numel(), (4, 4, 4, 4, 0, 0, 0))]
        code.add("adam_step", loops, [*tensors, count, *shared], results=3, updates=True)


RULES.update(_fused_adam=partial(_adam, False), _fused_adamw=partial(_adam, True))
