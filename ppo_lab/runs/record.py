"""The one record of what a run is, as its folder holds it. Imports neither torch nor SB3.

`experiment.py` writes it. Arms, the skipping of finished runs, resuming, `eval` and `export` all read it here.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ppo_lab.errors import UsageError
from ppo_lab.runs.config import digest
from ppo_lab.runs.sources import RunCode, stored_sources
from ppo_lab.settings.schema import SETTINGS
from ppo_lab.utils.fingerprints import MARK, hash_of

Stack = Mapping[str, list[Any]]
"""As `describe_stack` returns it."""

# These change neither what the policy sees nor what its actions do.
_OF_REWARDS = {"TransformReward", "ClipReward", "NormalizeReward", "ClipRewardEnv"}
_OF_RETURNS = {*_OF_REWARDS, "TimeLimit"}


@dataclass(frozen=True)
class Record:
    """A run's config.json, and its copies of the user's code."""

    config: Mapping[str, Any]
    code: RunCode | None
    """None if a copy is missing."""

    @classmethod
    def read(cls, folder: Path, config: Mapping[str, Any]) -> Self:
        return cls(config, stored_sources(folder, config))

    @property
    def basis(self) -> str:
        """A hash of what every release has recorded. A run from before a setting existed has its default."""
        if self.code is None:
            return self.config["arm"]
        settings = self.config["settings"].items()
        changed = {name: value for name, value in settings if name not in SETTINGS or value != SETTINGS[name].default}
        subclass = [] if self.config["class"].startswith("ppo_lab.") else [self.config["class"]]
        return digest(changed, [*self.code.variants_code(), *subclass, *map(hash_of, self.config.get("changes", ()))])

    @property
    def details(self) -> dict[str, Any]:
        """The rest of what tells one experiment from another, but for the first weights. Older runs lack some keys."""
        if self.code is None:
            return {}
        found: dict[str, Any] = {} if self.code.imports is None else {"imports": self.code.imports_code()}
        if "env_stack" in self.config:
            found["eval_env"] = self.config.get("eval_env")
            return found | {"modules": self.code.modules, "objects": self.config["objects"], "stack": self._own_stack()}
        return found | ({} if self.config["environment"] is None else {"stack": []})

    def start(self, is_shared: bool = False) -> str | None:
        """What the first weights count as, or None if the run drew them itself.

        If they are from a run with the same seed, and not `is_shared` with other seeds, it is that run's experiment.
        """
        if (start := self.config.get("started_from")) is None:
            return None
        is_own = not is_shared and start.get("seed") == self.config["settings"]["seed"]
        return start.get("experiment") or start["weights"] if is_own else start["weights"]

    @property
    def arm(self) -> str:
        return arm_hash(self.basis, self.details, self.start())

    @property
    def lost_statistics(self) -> bool:
        """Whether it learnt under `NormalizeObservation`, in a release that did not save that wrapper's statistics."""
        wrappers = json.dumps(self.config["settings"].get("wrappers"))
        return "env_stack" not in self.config and "NormalizeObservation" in wrappers

    def shown(self) -> dict[str, Any]:
        """For a table of what differs between arms, beside the settings."""
        start, details = self.config.get("started_from"), self.details
        found = {
            "class": None if self.config["class"].startswith("ppo_lab.") else self.config["class"],
            "started_from": start and f"{Path(start['from']).name}{MARK}{start['weights'][:6]}",
            "environment": ", ".join(map(_text, details.get("stack", ()))),
            "eval_env": details.get("eval_env"),
            "changed": ", ".join(f"{each['what']} at step {each['step']}" for each in self.config.get("changes", ())),
        }
        return {name: value for name, value in (found | details.get("objects", {})).items() if value}

    def require_same_env(self, now: Mapping[str, Any], stack: Stack | None = None) -> None:
        """Raise unless the run trained on this environment, given by `describe_env` and `describe_stack`."""
        saved = self.config["settings"]
        ids = [found[0] for each in (saved, now) if (found := re.search(r"[^:]+-v\d+$", str(each["env"])))]
        if len(set(ids)) > 1:
            raise UsageError("The run trained on {}, not on {}.".format(*ids))
        for name in ("env_kwargs", "wrappers", "atari", "other_servers"):
            if name in saved and name in now and _relevant(saved[name]) != _relevant(now[name]):
                had, have = ("servers had", "these have") if "remote" in now else ("environment had", "this one has")
                raise UsageError(f"The run's {had} {name}={saved[name]!r}, and {have} {now[name]!r}.")
        if stack is not None and (had_stack := self.config.get("env_stack", stack)) != stack:
            raise UsageError(f"The run's environment was {_stack_text(had_stack)}, and this is {_stack_text(stack)}.")

    def require_same_physics(self, stack: Stack) -> None:
        """Raise if the run's environment had attributes, or a model's file, that one made from its settings lacks."""
        bases = (
            self.with_own_xml() if "request" in self.config["command"] else self.config.get("env_stack", stack)["bases"]
        )
        had = {_text(base) for base in bases if base["settings"]}
        if missing := had - set(map(_text, stack["bases"])):
            cause = " Has its xml_file been edited since?" if self.with_own_xml() else ""
            raise UsageError(f"The run trained on {min(missing)}, which its settings do not make.{cause}")

    def require_same_inputs(self, stack: Stack) -> None:
        """Raise unless another environment has the wrappers through which the policy saw and acted."""
        if missing := missing_wrappers(self.config.get("env_stack", stack), stack):
            raise UsageError(
                f"The policy learnt under {missing}, which this environment lacks. Name a factory that makes it so, "
                "as in --env module:factory."
            )

    def with_own_xml(self) -> list[Any]:
        """Those of the environments whose MuJoCo model is from a file of the user's."""
        return [base for base in self.config.get("env_stack", {}).get("bases", ()) if "xml_file" in base["settings"]]

    def _own_stack(self) -> list[Any]:
        """The entries of the environment's stack that its settings do not imply."""
        if "request" in self.config["command"]:  # no Python code came between the flags and the run
            return self.with_own_xml()
        stack, is_from_text = self.config["env_stack"], self.config.get("environment") is not None
        named = str(self.config["settings"].get("env")).rpartition(":")[2]

        def is_implied(base: Mapping[str, Any]) -> bool:
            is_named = len(stack["bases"]) == 1 and named in (base["id"], base["name"].rpartition(":")[2])
            return not base["settings"] and MARK not in json.dumps(base) and (is_from_text or is_named)

        mix = [{"name": f"mix{MARK}{each}", "settings": {}} for each in stack.get("mix", ())]
        wrappers = [] if is_from_text else [entry for each in stack["wrappers"] for entry in each]
        return [*(base for base in stack["bases"] if not is_implied(base)), *wrappers, *mix]


def arm_hash(basis: str, details: Mapping[str, Any], start: str | None) -> str:
    return digest({}, [basis, hash_of({name: each for name, each in details.items() if each}), start or ""])


def missing_wrappers(trained: Stack, other: Stack) -> str:
    """Those through which the policy saw and acted, and that the other environment lacks."""
    had, have = (
        {_text(x) for chain in each["wrappers"] for x in chain if x["name"] not in _OF_RETURNS}
        for each in (trained, other)
    )
    return ", ".join(sorted(had - have))


def task_text(stack: Stack) -> str:
    """All that decides an evaluation's raw returns."""
    bases = {_text(base | {"settings": base["settings"] | base["keywords"]}) for base in stack["bases"]}
    wrappers = {_text(entry) for chain in stack["wrappers"] for entry in chain if entry["name"] not in _OF_REWARDS}
    return ", ".join([*sorted(bases), *sorted(wrappers)])


def _text(entry: Mapping[str, Any]) -> str:
    settings = ", ".join(f"{name}={value}" for name, value in entry["settings"].items())
    return (entry.get("id") or entry["name"]) + (f"({settings})" if settings else "")


def _stack_text(stack: Stack) -> str:
    wrappers = " or ".join(", ".join(map(_text, each)) or "no wrapper" for each in stack["wrappers"])
    return f"{' or '.join(map(_text, stack['bases']))} under {wrappers}"


def _relevant(setting: Any) -> Any:
    """An environment's setting without `render_mode`, which cannot change its episodes. `True` means no keywords."""
    if isinstance(setting, dict):
        return {name: value for name, value in setting.items() if name != "render_mode"}
    return {} if setting is None or setting is True else setting
