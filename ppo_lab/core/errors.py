"""Errors that name their cause in one line."""

import difflib
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path


class UsageError(ValueError):
    """A mistake in what the user asked for. The command line prints it without a traceback."""


class NewerFormat(UsageError):
    """A file that a later version wrote."""


class TrainingError(ValueError):
    """Training cannot go on, for a reason that the message gives in full."""


class Diverged(TrainingError):
    """An update has made the loss or the weights NaN or infinite."""


class RemoteError(ConnectionError):
    """A server of environments is absent, lost, or has refused. The message names its address."""


class Unsuited(Exception):
    """An engine cannot run a stage. The message is the reason."""


class NeedsRealData(Exception):
    """A user's code fails on made-up observations, so a trial has to wait for the first rollout."""


def unknown(kind: str, name: object, known: Iterable[str]) -> UsageError:
    """The error for a name that does not exist, with the nearest that does."""
    by_folded = {option.lower(): option for option in sorted(known)}
    if near := difflib.get_close_matches(str(name).lower(), by_folded, n=1):
        advice = f"Did you mean {by_folded[near[0]]!r}?"
    elif 0 < len(by_folded) <= 12:
        advice = f"Choose from: {', '.join(by_folded.values())}."
    else:
        advice = "" if by_folded else "There are none."
    return UsageError(f"Unknown {kind} {name!r}. {advice}".strip())


@cache
def _library_roots() -> tuple[Path, ...]:
    specs = [find_spec(name) for name in ("ppo_lab", "torch", "stable_baselines3", "numpy", "gymnasium")]
    return tuple(Path(spec.origin).parent for spec in specs if spec and spec.origin)


@cache
def is_users_file(filename: str) -> bool:
    """Whether code comes from outside Python, this package and the libraries that it stands on."""
    path = Path(filename)
    in_stdlib = path.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in path.parts
    generated = filename.startswith("<frozen")
    return not (in_stdlib or generated or any(path.is_relative_to(root) for root in _library_roots()))


def describe(error: BaseException, first_line_only: bool = False) -> str:
    """An exception on one line, with the last place in the user's code that it passed through."""
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error.msg} ({error.filename}:{error.lineno})"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
    place = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    message = str(error).partition("\n")[0] if first_line_only else str(error)
    return f"{type(error).__name__}: {' '.join(message.split())}{place}"


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Before training starts, whatever goes wrong comes from what was asked for."""
    try:
        yield
    except (UsageError, TrainingError, RemoteError):
        raise
    except Exception as error:
        raise UsageError(f"Cannot make {what}: {describe(error)}") from error


@contextmanager
def on_made_up_data() -> Iterator[None]:
    """Within this, an unexpected error may be the data's fault and not the model's, and becomes `NeedsRealData`."""
    try:
        yield
    except (UsageError, Unsuited):
        raise
    except Exception as error:
        raise NeedsRealData from error
