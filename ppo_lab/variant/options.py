"""A variant's options: finding them in its class, and making instances with them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ppo_lab.errors import UsageError, describe, unknown
from ppo_lab.variant.variant import Variant


def options_of(kind: type[Variant]) -> dict[str, dataclasses.Field[Any]]:
    """The options by name. If the user did not decorate the class, this turns it into a dataclass."""
    for base in reversed(kind.__mro__):
        if issubclass(base, Variant) and base is not Variant and "__dataclass_fields__" not in vars(base):
            frozen = getattr(getattr(base, "__dataclass_params__", None), "frozen", False)
            try:
                dataclasses.dataclass(base, eq=False, kw_only=True, frozen=frozen)
            except (TypeError, ValueError) as error:
                raise UsageError(f"The options of {base.__name__} are broken: {error}") from error
    fields: Any = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {field.name: field for field in fields if field.init}


def instantiate(kinds: list[type[Variant]], options: Mapping[str, Any]) -> list[Variant]:
    """Make one instance of each class, and give each the options that it has a field for."""
    known = [options_of(kind) for kind in kinds]
    names = {name for fields in known for name in fields}
    for name in options.keys() - names:
        raise unknown("variant option", name, names)
    parts = []
    for kind, fields in zip(kinds, known, strict=True):
        try:
            parts.append(kind(**{name: value for name, value in options.items() if name in fields}))
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"Cannot make the variant {kind.__name__}: {describe(error)}") from error
    return parts
