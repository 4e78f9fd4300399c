"""Writes files atomically, and checks their format versions."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ppo_lab.errors import NewerFormat, UsageError


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write to a temporary file and then rename it to `path`, so that a failure leaves the old file intact."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        if partial.exists():
            partial.unlink()


def require_format(found: object, known: int, what: str) -> None:
    if type(found) is not int or found < 1:
        raise UsageError(f"{what} is damaged: it has no format version.")
    if found > known:
        raise NewerFormat(f"{what} has format {found}, and this PPO Lab reads up to {known}. Upgrade PPO Lab.")
