"""The `locals` that SB3's callbacks read. Entries that are costly are computed only when a callback reads them."""

from collections.abc import Callable, ItemsView, Iterator, ValuesView
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback

from ppo_lab.users_code import runs_users_code
from ppo_lab.utils.patches import callees_in

_AT_EACH_STEP = ("on_step", "_on_step", "update_locals", "update_child_locals")


class Lazy:
    """An entry of `Locals` that is computed when it is first read."""

    __slots__ = ("compute",)

    def __init__(self, compute: Callable[[], Any]) -> None:
        self.compute = compute


class Locals(dict[str, Any]):
    """A dict whose `Lazy` entries are computed by every method that hands out a value."""

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if type(value) is Lazy:
            value = self[key] = value.compute()
        return value

    def __iter__(self) -> Iterator[str]:  # with this override, dict(), update() and ** use `__getitem__`
        return super().__iter__()

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: str, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        super().setdefault(key, default)
        return self[key]

    def items(self) -> ItemsView[str, Any]:  # type: ignore[override]
        return ItemsView(self)

    def values(self) -> ValuesView[Any]:  # type: ignore[override]
        return ValuesView(self)

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def update(self, *others: Any, **named: Any) -> None:
        if named or not others or others[0] is not self:
            super().update(*others, **named)


def is_idle(callback: BaseCallback) -> bool:
    """Whether this is the empty callback that SB3 makes when the user passes none."""
    if type(callback) is CallbackList:
        return all(is_idle(child) for child in callback.callbacks)
    is_empty = type(callback) is ConvertCallback and callback.callback is None
    return is_empty and not callees_in((BaseCallback, ConvertCallback), _AT_EACH_STEP).replaced()


def has_users_callback(callback: BaseCallback) -> bool:
    """Whether a callback, or one that it calls, runs code of the user's, which might read or change anything."""
    active = [each for each in callbacks_in(callback) if not is_idle(each)]
    return runs_users_code(*active) or any(type(each) is ConvertCallback for each in active)


def callbacks_in(callback: BaseCallback | None) -> Iterator[BaseCallback]:
    """A callback, and those that it calls."""
    if callback is not None:
        yield callback
        inner = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
        for each in (*inner, *getattr(callback, "callbacks", ())):
            yield from callbacks_in(each)
