"""Checkpoint files. A checkpoint is a model file with one more member, which holds the `TrainState`."""

import io
import logging
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ppo_lab.errors import NewerFormat, UsageError, describe
from ppo_lab.runs.files import atomic_write, require_format
from ppo_lab.runs.model_file import CHECKPOINT, decoded, encoded

FORMAT = 1
_KEPT = 2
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
    with zipfile.ZipFile(archive, "a") as members, members.open(CHECKPOINT, "w", force_zip64=True) as member:
        torch.save({"format": FORMAT, **encoded(state)}, member)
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
            state = torch.load(io.BytesIO(members.read(CHECKPOINT)), map_location="cpu", weights_only=True)
        require_format(state.pop("format", None), FORMAT, f"The checkpoint {path}")
        return decoded(state)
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
