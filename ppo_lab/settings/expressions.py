"""Parses values that are written as Python or JSON, such as `dict(net_arch=[64, 64])`. No code is ever run."""

import ast
import math
import operator
from contextlib import suppress
from typing import Any

from ppo_lab.errors import UsageError, unknown

_MAX_LENGTH, _MAX_DEPTH = 10_000, 20
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None, "inf": math.inf, "nan": math.nan}
_SIGNS: dict[type, Any] = {ast.USub: operator.neg, ast.UAdd: operator.pos}
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_CONTAINERS: dict[type, Any] = {ast.List: list, ast.Tuple: tuple}
_TORCH_PREFIXES = ("torch.", "th.")


def parse(text: str) -> Any:
    """Numbers, strings, lists, dicts, `dict(...)`, and classes such as `nn.ReLU` or `torch.optim.RMSprop`."""
    if len(text) > _MAX_LENGTH:
        raise UsageError(f"An expression may have {_MAX_LENGTH:,} characters, and this one has {len(text):,}.")
    try:
        tree = ast.parse(f"({text.strip()}\n)" if text.strip() else "", mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise UsageError(f"Cannot read {text[:80]!r} as a value.") from None
    return _value(tree.body, 0)


def _value(node: ast.expr | None, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise UsageError(f"An expression may nest {_MAX_DEPTH} deep.")
    if isinstance(node, ast.Constant) and not isinstance(node.value, (bytes, complex, type(...))):
        return node.value
    if isinstance(node, (ast.List, ast.Tuple)):
        return _CONTAINERS[type(node)](_value(item, depth + 1) for item in node.elts)
    if isinstance(node, ast.Dict) and all(isinstance(key, ast.Constant) for key in node.keys):
        return _mapping([(_value(key, depth), item) for key, item in zip(node.keys, node.values, strict=True)], depth)
    if isinstance(node, ast.UnaryOp) and type(node.op) in _SIGNS:
        number = _value(node.operand, depth + 1)
        if isinstance(number, (int, float)):
            return _SIGNS[type(node.op)](number)
    if isinstance(node, ast.BinOp):
        return _arithmetic(node, depth)
    if isinstance(node, ast.Call):
        if _dotted(node.func) != "dict" or node.args or not all(keyword.arg for keyword in node.keywords):
            raise UsageError(f"The call {_dotted(node.func) or '...'}(...) is not allowed; only dict(key=value) is.")
        return _mapping([(keyword.arg, keyword.value) for keyword in node.keywords], depth)
    if name := _dotted(node):
        return _CONSTANTS[name.lower()] if name.lower() in _CONSTANTS else named_class(name)
    raise UsageError(
        f"An expression may hold numbers, strings, lists, dicts and class names, not a {type(node).__name__}."
    )


def _arithmetic(node: ast.BinOp, depth: int) -> Any:
    left, right = _value(node.left, depth + 1), _value(node.right, depth + 1)
    if type(node.op) in _OPERATORS and all(type(side) in (int, float) for side in (left, right)):
        with suppress(ArithmeticError):
            return _OPERATORS[type(node.op)](left, right)
    is_flat = isinstance(left, list) and all(type(item) is int for item in left)
    if isinstance(node.op, ast.Mult) and is_flat and type(right) is int and abs(right) * (len(left) or 1) <= 1000:
        return left * right
    raise UsageError(f"Cannot work out {ast.unparse(node)[:80]}. Numbers take + - * /, and a list of widths *.")


def _mapping(pairs: list[tuple[Any, ast.expr]], depth: int) -> dict[Any, Any]:
    result = {}
    for key, item in pairs:
        if key in result:
            raise UsageError(f"The key {key!r} is repeated.")
        result[key] = _value(item, depth + 1)
    return result


def _dotted(node: ast.expr | None) -> str | None:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *parts[::-1]]) if isinstance(node, ast.Name) else None


def named_class(name: str) -> type:
    """The class of this name among torch's layers and optimizers, and SB3's features extractors."""
    import torch
    from stable_baselines3.common import torch_layers
    from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

    homes = {"nn.": (torch.nn, torch.nn.Module), "optim.": (torch.optim, torch.optim.Optimizer)}
    known: dict[str, type] = {"RMSpropTFLike": RMSpropTFLike}
    for prefix, (module, base) in (homes | {"": (torch_layers, torch_layers.BaseFeaturesExtractor)}).items():
        known |= {
            prefix + key: kind
            for key, kind in vars(module).items()
            if isinstance(kind, type) and issubclass(kind, base)
        }
    short = next((name.removeprefix(prefix) for prefix in _TORCH_PREFIXES if name.startswith(prefix)), name)
    if short not in known:
        raise unknown("name", name, known)
    return known[short]
