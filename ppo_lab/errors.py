"""The package's exceptions, and helpers that put an error's cause on one line."""

import difflib
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ppo_lab.users_code import is_users_file


class UsageError(ValueError):
    """A mistake in what the user asked for. The command line prints it without a traceback."""


class NewerFormat(UsageError):
    """A file was written by a later version of PPO Lab."""


class TrainingError(ValueError):
    """Training cannot continue. The message gives the whole reason, so the command line prints no traceback."""


class MissingNormalizer(UserWarning):
    """A model that acts on normalised observations was loaded without its `VecNormalize`."""


class Diverged(TrainingError):
    """An update made the loss or the weights NaN or infinite. The model is back as it was before that update."""


class NanOutputs(TrainingError):
    """The policy's outputs were NaN while it acted. In plain torch, the distribution's own check would have raised."""

    def __init__(self, env: int) -> None:
        super().__init__(env)

    def __str__(self) -> str:
        return (
            f"The policy's outputs for environment {self.args[0]} are NaN. Look for a mask that allows no action, or "
            "for a division by zero in the network."
        )


class WorkerError(TrainingError, RuntimeError):
    """An environment in a worker process raised an exception, or the process died."""


class RemoteError(ConnectionError):
    """A server of remote environments is unreachable, was lost, or refused a request. The message has its address."""


class UnsupportedError(Exception):
    """An engine cannot run a stage. The message is the reason."""


class Disagreement(UnsupportedError):
    """A replay gave other results than plain torch, or failed where that does not. Its stage goes to `eager`."""


class NeedsRealData(Exception):
    """The user's code failed on made-up data, so a trial has to wait for the first rollout."""


def unknown(kind: str, name: object, known: Iterable[str]) -> UsageError:
    """Make the error for a name that does not exist. It suggests the closest one of `known`."""
    by_folded = {option.lower(): option for option in sorted(known)}
    if near := difflib.get_close_matches(str(name).lower(), by_folded, n=1):
        advice = f"Did you mean {by_folded[near[0]]!r}?"
    elif 0 < len(by_folded) <= 12:
        advice = f"Choose from: {', '.join(by_folded.values())}."
    else:
        advice = "" if by_folded else "There are none."
    return UsageError(f"Unknown {kind} {name!r}. {advice}".strip())


def shape_or_type(value: object) -> str:
    """Describe a wrong result in a message: a tensor by its shape, and anything else by its type."""
    kind = type(value)
    return f"shape {tuple(value.shape)}" if hasattr(value, "detach") and hasattr(value, "shape") else kind.__name__


def describe(error: BaseException, first_line_only: bool = False) -> str:
    """An exception as one line, with the last place in the user's code that it passed through."""
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error.msg} ({error.filename}:{error.lineno})"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
    place = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    message = str(error).partition("\n")[0] if first_line_only else str(error)
    return f"{type(error).__name__}: {' '.join(message.split())}{place}"


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Raise an exception again as `UsageError("Cannot make <what>: ...")`, unless it is one of ours already.

    It wraps the set-up of a run, which fails only for what the user asked.
    """
    try:
        yield
    except (UsageError, TrainingError, RemoteError):
        raise
    except Exception as error:
        raise UsageError(f"Cannot make {what}: {describe(error)}") from error


@contextmanager
def on_made_up_data() -> Iterator[None]:
    """Turn an unexpected exception into `NeedsRealData`, since the made-up data may be at fault."""
    try:
        yield
    except (UsageError, UnsupportedError):
        raise
    except Exception as error:
        raise NeedsRealData from error
