"""Write a policy as one file that runs without PPO Lab: from raw observations to deterministic actions."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ppo_lab.cli.parser import Parser
from ppo_lab.cli.stored import BEST, stored_policy
from ppo_lab.errors import MissingNormalizer, UsageError, explained
from ppo_lab.settings import readers
from ppo_lab.settings.schema import Setting
from ppo_lab.utils.imports import require_extra

if TYPE_CHECKING:
    from ppo_lab.algorithm import PPO
    from ppo_lab.export.module import Parts

_OWN = (
    Setting("out", readers.text, "policy.onnx", "a .onnx file, or a .pt2 file for torch.export.load"),
    BEST,
    Setting("variant", readers.text, None, "for a model file: its variant's .py file, if it is not found by name"),
    Setting("normalizer", readers.text, None, "for a model file that lacks its VecNormalize: the file of that"),
)
_KNOWN_WRAPPERS = ("VecNormalize", "VecFrameStack", "VecMonitor", "VecCheckNan", "VecVideoRecorder")


def command(argv: Sequence[str], prog: str) -> None:
    parser = Parser(prog, __doc__)
    parser.add_argument("run", type=Path, help="the run's folder, or a model's .zip file")
    args = parser.read_values(argv, _OWN)
    source, out = args["run"], Path(args["out"])
    if out.suffix.lower() not in (".onnx", ".pt2") or out.is_dir():
        raise UsageError(f"--out must be a file that ends in .onnx or .pt2, not {out}.")
    if out.suffix.lower() == ".onnx":
        require_extra("export", "ONNX")
    if source.name in ("model.zip", "best_model.zip") and source.with_name("config.json").is_file():
        source, args["best"] = source.parent, args["best"] or source.name == "best_model.zip"
    if not source.is_file() and (args["variant"] or args["normalizer"]):
        raise UsageError("A run's folder has its variant and its normaliser, so pass no --variant or --normalizer.")
    with ExitStack() as stack:
        config: Mapping[str, Any] = {}
        if source.is_file():
            model, given = _from_file(source, args)
        else:
            record, model = stack.enter_context(stored_policy(source, args["best"], "cpu"))
            config, given = record.config, None
            _check_wrappers(config["settings"].get("vec_wrappers", []))
            if config["status"] in ("diverged", "failed"):
                warnings.warn(f"This run {config['status']}, so these are its weights from before that.", stacklevel=2)

        from ppo_lab.export.normalizing import normalizer_of
        from ppo_lab.export.writing import export

        inputs, outputs = export(model, given or normalizer_of(model), _raw_spaces(model, config), out)
    print(f"Wrote {out}, which agrees with predict. For n observations:")
    for title, arrays in (("input", inputs), ("output", outputs)):
        for name, array in arrays.items():
            sizes: list[Any] = list(array.shape)
            sizes[name in ("h", "c", "next_h", "next_c")] = "n"
            print(f"  {title:<7}{name}: {array.dtype} ({', '.join(map(str, sizes))})")


def _from_file(path: Path, args: Mapping[str, Any]) -> tuple[PPO, Any]:
    from stable_baselines3.common.vec_env import VecNormalize

    from ppo_lab.algorithm import PPO, parts_of
    from ppo_lab.envs.normalization import scale_alike, scaling_of

    if args["best"]:
        raise UsageError("--best needs a run's folder.")
    with explained(f"the policy of {path}"), warnings.catch_warnings(action="ignore", category=MissingNormalizer):
        model = PPO.load(path, device="cpu", variant=args["variant"])
    with explained(f"a VecNormalize from {(file := args['normalizer'])}"):
        normalizer = file and pickle.loads(Path(file).read_bytes())
    if file and not isinstance(normalizer, VecNormalize):
        raise UsageError(f"{file} holds a {type(normalizer).__name__}, not a VecNormalize.")
    carried, found = parts_of(model).saver.carried, scaling_of(normalizer)
    saved = carried.scaling
    if (carried.lacks_normalizer or (saved and file)) and not carried.may_have_had(normalizer):
        advice = f"{file} does not normalise them." if file else "Pass its VecNormalize with --normalizer."
        raise UsageError(f"{path} was trained on normalised observations. {advice}")
    if saved == [] and found:
        raise UsageError(f"{path} was trained on raw observations, so pass no --normalizer.")
    if saved and len(saved) == len(found) and not scale_alike(saved, found):
        warnings.warn(f"{file} has other statistics than {path} was saved with.", stacklevel=2)
    return model, normalizer


def _check_wrappers(innermost_first: Sequence[str]) -> None:
    """A wrapper of the user's own is not exported, and may have changed the observations or the actions."""
    if unknown := [name for name in innermost_first if name not in _KNOWN_WRAPPERS]:
        warnings.warn(
            f"The export lacks whatever {' and '.join(unknown)} did to observations and actions.", stacklevel=2
        )


def _raw_spaces(model: PPO, config: Mapping[str, Any]) -> Parts:
    """The spaces of the export's observations. Only the environment can say whether SB3 has transposed its images."""
    from stable_baselines3.common.preprocessing import is_image_space

    from ppo_lab.envs.config import make_from_config, saved_env_config
    from ppo_lab.export.module import parts_by_key

    parts = parts_by_key(model.observation_space)
    if config and any(map(is_image_space, parts.values())):
        with (
            suppress(UsageError, OSError),
            closing(make_from_config(saved_env_config(config, "") | {"n_envs": 1})) as env,
        ):
            parts = parts_by_key(env.observation_space)
    return {key: part for key, part in parts.items() if key not in model.critic_only}
