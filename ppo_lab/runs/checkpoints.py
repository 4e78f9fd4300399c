"""Checkpoint files. A checkpoint is a model file with one more member, which holds the `TrainState`."""

import io
import logging
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ppo_lab.errors import NewerFormat, UsageError, describe
from ppo_lab.runs.files import atomic_write, require_format

FORMAT = 1
_MEMBER, _KEPT, _ARRAY = "lab/checkpoint.pt", 2, "numpy.ndarray"
log = logging.getLogger("ppo_lab")


def checkpoints_of(run: Path) -> list[Path]:
    """A run's checkpoint files, newest first."""
    return sorted((run / "checkpoints").glob(f"step-{'[0-9]' * 15}.zip"), reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.removeprefix("step-"))


def write_checkpoint(run: Path, save_model: Callable[[Any], None], state: Mapping[str, Any]) -> None:
    """Write a checkpoint, and only then delete all but the newest two."""
    archive = io.BytesIO()
    save_model(archive)
    with zipfile.ZipFile(archive, "a") as members, members.open(_MEMBER, "w", force_zip64=True) as member:
        torch.save({"format": FORMAT, **_encoded(state)}, member)
    (run / "checkpoints").mkdir(exist_ok=True)
    with atomic_write(run / "checkpoints" / f"step-{state['timesteps']:015d}.zip") as file:
        file.write(archive.getbuffer())
    for old in checkpoints_of(run)[_KEPT:]:
        old.unlink()


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Verify the whole file, and return its `TrainState`. No code is unpickled."""
    try:
        with zipfile.ZipFile(path) as members:
            if (damaged := members.testzip()) is not None:
                raise ValueError(f"the checksum of {damaged} is wrong")
            for needed in ("data", "policy.pth", "policy.optimizer.pth", "lab/settings.json", "lab/state.pt"):
                members.getinfo(needed)
            state = torch.load(io.BytesIO(members.read(_MEMBER)), map_location="cpu", weights_only=True)
        require_format(state.pop("format", None), FORMAT, f"The checkpoint {path}")
        return _decoded(state)
    except (UsageError, PermissionError):
        raise
    except Exception as error:
        raise UsageError(f"The checkpoint {path} is damaged: {describe(error)[:200]}") from error


def latest_valid_checkpoint(run: Path) -> tuple[Path, dict[str, Any]]:
    """The newest checkpoint that can be read, and its state. Any newer ones are then renamed to *.damaged."""
    damaged: dict[Path, UsageError] = {}
    for path in checkpoints_of(run):
        try:
            state = read_checkpoint(path)
        except NewerFormat:
            raise
        except UsageError as error:
            damaged[path] = error
            continue
        for broken, cause in damaged.items():
            log.warning("%s. Using the one before it, %s.", str(cause).rstrip("."), path.name)
            broken.replace(broken.with_suffix(".damaged"))
        return path, state
    raise UsageError(" ".join([f"{run} has no checkpoint to resume from.", *map(str, damaged.values())]))


def _encoded(value: Any) -> Any:
    """Turn NumPy arrays into tensors of bytes, since `torch.load(weights_only=True)` cannot read them."""
    if isinstance(value, np.ndarray):
        data = torch.from_numpy(np.frombuffer(bytearray(value.tobytes()), np.uint8))
        return {_ARRAY: (value.dtype.str, value.shape, data)}
    if isinstance(value, Mapping):
        return {key: _encoded(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(_encoded, value))
    return value.item() if isinstance(value, np.generic) else value


def _decoded(value: Any) -> Any:
    if isinstance(value, dict) and _ARRAY in value:
        dtype, shape, data = value[_ARRAY]
        return np.frombuffer(data.numpy(), dtype).reshape(shape).copy()
    if isinstance(value, dict):
        return {key: _decoded(item) for key, item in value.items()}
    return type(value)(map(_decoded, value)) if isinstance(value, (list, tuple)) else value
