"""Makes a flag for each option of a variant. The option's type annotation decides how its text is read."""

import dataclasses
import types
import typing
from collections import abc
from contextlib import suppress
from enum import Enum
from typing import Any

from ppo_lab.errors import UsageError
from ppo_lab.settings import expressions, readers
from ppo_lab.settings.readers import Reader
from ppo_lab.settings.schema import Setting
from ppo_lab.variant.loading import VariantSource, declared_options
from ppo_lab.variant.options import options_of

_SIMPLE: dict[Any, Reader] = {
    bool: readers.boolean,
    int: readers.whole,
    float: readers.number,
    str: readers.text,
    dict: readers.keywords,
    abc.Mapping: readers.keywords,
    abc.Callable: readers.schedule,
}


def option_flags(variants: list[VariantSource]) -> dict[str, Setting]:
    flags = {}
    for found in variants:
        fields, notes = options_of(found.kind), declared_options(found.source)
        try:
            hints = typing.get_type_hints(found.kind)
        except NameError:  # imported for type checking only
            hints = {}
        for name, field in fields.items():
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            default = None if default is dataclasses.MISSING else default
            note = field.metadata.get("help") or notes.get(name, "")
            flags[name] = Setting(name, _reader(hints.get(name, Any)), default, note)
    return flags


def _reader(hint: Any) -> Reader:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        kinds = sorted((kind for kind in arguments if kind is not type(None)), key=lambda kind: kind is str)
        first = _first_of([_reader(kind) for kind in kinds])
        return readers.optional(first) if len(kinds) < len(arguments) else first
    if origin is typing.Literal:
        return _one_of({str(choice): choice for choice in arguments})
    if isinstance(origin, type) and issubclass(origin, Enum):
        return _one_of(dict(origin.__members__))
    if origin in (list, tuple, abc.Sequence):
        return lambda value: (tuple if origin is tuple else list)(_sequence(value))
    if origin is type:
        return lambda value: readers.named_object(value) if ":" in value else expressions.named_class(value)
    return _SIMPLE.get(origin) or _first_of([lambda value: expressions.parse(str(value)), readers.text])


def _first_of(readers: list[Reader]) -> Reader:
    """A reader that tries these in turn, for a union of types."""

    def read(value: Any) -> Any:
        for reader in readers[:-1]:
            with suppress(UsageError):
                return reader(value)
        return readers[-1](value)

    return read


def _one_of(choices: dict[str, Any]) -> Reader:
    return lambda value: choices[readers.one_of(*choices)(str(value))]


def _sequence(value: Any) -> Any:
    value = expressions.parse(value) if isinstance(value, str) else value
    return value if isinstance(value, (list, tuple)) else [value]
