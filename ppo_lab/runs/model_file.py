"""The layout of a model file: SB3's zip file, with three members of ours that plain SB3 ignores."""

import base64
import io
import json
import os
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from stable_baselines3.common.save_util import data_to_json, json_to_data

from ppo_lab.errors import UsageError, describe
from ppo_lab.runs.files import atomic_write, require_format
from ppo_lab.runs.old_pickles import under_old_names
from ppo_lab.utils.trees import leaves

FORMAT = 1
_SETTINGS, _OPTIONS, _STATE = "lab/settings.json", "lab/options.json", "lab/state.pt"
CHECKPOINT, _ARRAY = "lab/checkpoint.pt", "numpy.ndarray"

# SB3 loads each .pth member into the model's attribute of that name. So a member of this name makes it raise.
NEEDS_VARIANT, NEEDS_PPO_LAB = "this policy needs its PPO Lab variant", "this policy needs PPO Lab"
PathOrFile = str | Path | io.BufferedIOBase


@dataclass
class ModelExtras:
    """The contents of our three members."""

    settings: dict[str, Any] = field(default_factory=dict)
    """Our settings and the variant's name, as plain JSON."""
    options: dict[str, Any] = field(default_factory=dict)
    """The variant's options. One that JSON cannot hold, such as a function, is pickled as SB3 pickles a schedule."""
    state: dict[str, Any] = field(default_factory=dict)
    """The variant's tensors and attributes, the phases' optimizers, and what the environment's wrappers have learnt."""


def write_model(
    place: PathOrFile, write_sb3: Callable[[Any], None], extras: ModelExtras, states: Mapping[str, Any]
) -> None:
    """Write SB3's file with our members added. `states` are state dicts by attribute, which replace or join SB3's."""
    written, archive = io.BytesIO(), io.BytesIO()
    write_sb3(written)
    with zipfile.ZipFile(written) as sb3s, zipfile.ZipFile(archive, "w") as members:
        _warn_if_pickle_needs_ppo_lab(json.loads(sb3s.read("data")))
        for name in sb3s.namelist():
            if name.removesuffix(".pth") not in states:
                members.writestr(name, sb3s.read(name))
        for name, state in states.items():
            with members.open(f"{name}.pth", "w", force_zip64=True) as member:
                torch.save(state, member)
        members.writestr(_SETTINGS, json.dumps({"format": FORMAT, **extras.settings}, indent=2, default=_json_default))
        members.writestr(_OPTIONS, data_to_json(extras.options))
        with members.open(_STATE, "w", force_zip64=True) as member:
            torch.save(extras.state, member)
    if not isinstance(place, (str, os.PathLike)):
        place.write(archive.getbuffer())
        return
    path = Path(place)
    path = path if path.suffix else Path(f"{path}.zip")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(archive.getbuffer())


def read_extras(place: PathOrFile, custom_objects: dict[str, Any] | None = None) -> ModelExtras:
    """Read our members. For a file of plain SB3's, the result is empty."""
    with _opened(place) as members:
        if _SETTINGS not in members.namelist():
            return ModelExtras()
        settings = json.loads(members.read(_SETTINGS))
        require_format(settings.pop("format", None), FORMAT, f"The model {place}")
        with under_old_names():
            options = json_to_data(members.read(_OPTIONS).decode(), custom_objects)
        return ModelExtras(settings, options, _load_tensors(io.BytesIO(members.read(_STATE))))


def read_timesteps(place: PathOrFile) -> int:
    with _opened(place) as members:
        return int(json.loads(members.read("data"))["num_timesteps"])


def read_checkpoint_member(place: PathOrFile) -> dict[str, Any] | None:
    with _opened(place) as members:
        return (
            decoded(_load_tensors(io.BytesIO(members.read(CHECKPOINT)))) if CHECKPOINT in members.namelist() else None
        )


def shows_normalizing(place: PathOrFile) -> bool:
    """Whether the model may have learnt from normalised observations, as far as SB3's members tell.

    It keeps a raw observation only under `VecNormalize`, which turns those that it scales into float32.
    """
    with _opened(place) as members:
        data = json.loads(members.read("data"))
    if data.get("_last_original_obs") is None:
        return False
    last = json_to_data(json.dumps({"last": data.get("_last_obs")})).get("last")
    return last is None or any(leaf.dtype == np.float32 for leaf in leaves(last))


def encoded(value: Any) -> Any:
    """Turn NumPy arrays into tensors of bytes, since `torch.load(weights_only=True)` cannot read them."""
    if isinstance(value, np.ndarray):
        data = torch.from_numpy(np.frombuffer(bytearray(value.tobytes()), np.uint8))
        return {_ARRAY: (value.dtype.str, value.shape, data)}
    if isinstance(value, Mapping):
        return {key: encoded(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(encoded, value))
    return value.item() if isinstance(value, np.generic) else value


def decoded(value: Any) -> Any:
    if isinstance(value, dict) and _ARRAY in value:
        dtype, shape, data = value[_ARRAY]
        return np.frombuffer(data.numpy(), dtype).reshape(shape).copy()
    if isinstance(value, dict):
        return {key: decoded(item) for key, item in value.items()}
    return type(value)(map(decoded, value)) if isinstance(value, (list, tuple)) else value


@contextmanager
def _opened(place: PathOrFile) -> Iterator[zipfile.ZipFile]:
    source: Any = place
    if isinstance(place, (str, os.PathLike)) and not os.path.isfile(place):
        source = f"{place}.zip"
    try:
        with zipfile.ZipFile(source) as members:
            yield members
    except (UsageError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        raise UsageError(f"The model {place} is damaged or not a model: {describe(error)}") from error


def _warn_if_pickle_needs_ppo_lab(data: dict[str, Any]) -> None:
    for name, value in data.items():
        pickled = base64.b64decode(value.get(":serialized:", "")) if isinstance(value, dict) else b""
        if re.search(rb"(?s)\x8c.ppo_lab[.\x94]", pickled):  # a module's name, as pickle writes it
            warnings.warn(
                f"{name} refers to ppo_lab, so plain SB3 will not load this file without it. A function that "
                "captures a variant or a model does that; give it plain values instead.",
                stacklevel=4,
            )


def _load_tensors(file: IO[bytes]) -> dict[str, Any]:
    return torch.load(file, map_location="cpu", weights_only=True)


def _json_default(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else float(value)
