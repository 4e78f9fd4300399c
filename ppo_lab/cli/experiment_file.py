"""Reads the file of `--config`, which holds a command's flags, and writes the one that repeats a run."""

import os
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ppo_lab.cli.documents import Table, as_yaml, read_document, to_builtin_containers
from ppo_lab.cli.file_values import check_factory, check_value
from ppo_lab.cli.parser import Parser
from ppo_lab.cli.presets.zoo import BUILT_IN
from ppo_lab.cli.run_spec import RunSpec
from ppo_lab.errors import UsageError, unknown
from ppo_lab.runs.config import read_config
from ppo_lab.runs.copies import code_as_trained
from ppo_lab.runs.files import atomic_write
from ppo_lab.settings import readers
from ppo_lab.settings.schema import POLICY_KEYWORDS, SETTINGS, Setting
from ppo_lab.utils.user_modules import read_source
from ppo_lab.variant.earlier import is_retired
from ppo_lab.variant.loading import find_variants

CONFIG = Setting("config", readers.text, None, "a YAML file of flags, by their names with _; flags given here win")
NAME = "experiment.yml"
_WHAT = "experiment file"
# A flag on the command line also takes the place of these in the file.
_REPLACES = {"seed": ("seeds", "env_seed"), "seeds": ("seed", "env_seed")}
# These say where a run goes, and a repeat goes elsewhere.
_NOT_REPEATED = ("name", "runs_dir", "tensorboard_log", "track", "variant")


class ExperimentFile:
    """The values of a command's `--config`. Without that flag, there are none."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path or Path()
        self.of_a_run: Path | None = None
        """Its path, if it is in a run's folder."""
        self._values: dict[str, Any] = {}
        self._lines: dict[str, int] = {}
        table = Table() if path is None else read_document(path, _WHAT)
        if not isinstance(table, Table):
            raise UsageError(f"The {_WHAT} {path} must hold flags, one to a line, as in 'env: CartPole-v1'.")
        for key, value in table.items():
            if (name := str(key).lstrip("-").replace("-", "_")) in self._values:
                raise UsageError(f"{path}, line {table.lines[key]}: {key} repeats {name}.")
            self._values[name], self._lines[name] = to_builtin_containers(value), table.lines[key]

    def variants(self, several: bool) -> list[str]:
        """Those that it names, with paths that hold from the working directory."""
        if "variant" not in self._values:
            return []
        with self._at("variant"):
            texts = _axis(SETTINGS["variant"], self._values["variant"]) if several else [self._values["variant"]]
            parts = (SETTINGS["variant"].read(text, "variant").split("+") for text in texts)
            found = ["+".join(self._variant_part(part.strip()) for part in each) for each in parts]
            for variant in found:
                find_variants(variant)
        return found

    def beneath(
        self,
        given: Mapping[str, Any],
        flags: Mapping[str, Setting],
        options_of: Callable[[str], Collection[str]],
        axes: Collection[str] = (),
    ) -> dict[str, Any]:
        """The command line's flags over the file's, which are checked. Each of `axes` becomes a list of values."""
        found, replaced = {}, {"variant", *given, *_replaced_by(given)}
        for name, value in self._values.items():
            if name in replaced or (name not in flags and any(name in options_of(x) for x in self.variants(True))):
                continue  # the latter is an option of a variant that the command line has replaced
            with self._at(name):
                if name not in flags:
                    raise self._unknown(name, flags)
                values = _axis(flags[name], value) if name in axes else [value]
                values = [self._checked(flags[name], each, is_local=not self._is_remote(given)) for each in values]
                found[name] = values if name in axes else values[0]
        return found | {name: text for name, text in given.items() if name != CONFIG.name}

    def _checked(self, flag: Setting, value: Any, is_local: bool) -> Any:
        if flag.name == "search" and isinstance(value, dict):
            value = [f"{name}={space}" for name, space in value.items()]
        if flag.name in ("preset", "init_from") and isinstance(value, str) and value not in BUILT_IN:
            value = self._located(value)
            if flag.read(value) is not None and not os.path.exists(value):
                raise unknown(flag.name, value, BUILT_IN) if flag.name == "preset" else UsageError(f"No {value}.")
        if flag.name in ("runs_dir", "out", "tensorboard_log", "remote_keys") and isinstance(value, str):
            value = os.path.expanduser(value)
        if flag.name == "name" and isinstance(value, str):  # an editor may store an accent apart from its letter
            value = unicodedata.normalize("NFC", value)
        if flag.name == "seeds" and isinstance(value, list):
            raise UsageError("seeds is a count. To name them, write seed.")
        check_value(flag, flag.name, value)
        if flag.name == "env" and ":" in value:
            check_factory(value)
        elif flag.name == "env" and is_local:
            from ppo_lab.envs.registry import find_spec

            find_spec(value)
        return value

    def _is_remote(self, given: Mapping[str, Any]) -> bool:
        return not {"ray", "remote"}.isdisjoint({*given, *self._values})

    def _located(self, path: str) -> str:
        """A file is looked for beside this one, and then in the working directory."""
        beside = self._path.parent / os.path.expanduser(path)
        return str(beside) if beside.exists() else path

    def _variant_part(self, part: str) -> str:
        """A built-in variant that a release has changed since the run is taken from the run's copy."""
        copy = self._path.with_name(f"{part}.py") if part.isidentifier() else None
        if copy is not None and copy.is_file() and is_retired(read_source(copy)):
            return str(copy)
        return self._located(part) if part.endswith(".py") else part

    def _unknown(self, name: str, flags: Collection[str]) -> UsageError:
        if name in ("seeds", "part", "jobs", "search", "trials"):
            return UsageError(f"{name} is for {'tune' if name in ('search', 'trials') else 'sweep'}, not this command.")
        if (isinstance(self._values[name], dict) and not name.isidentifier()) or name in ("default", "atari"):
            return UsageError("This key is no flag. If the file is a preset, pass it as --preset.")
        return unknown("key", name, flags)

    @contextmanager
    def _at(self, name: str) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise UsageError(f"{self._path}, line {self._lines[name]}: {error}") from None


@contextmanager
def experiment_file(argv: Sequence[str]) -> Iterator[ExperimentFile]:
    """Yield the file that `--config` names. If it is in a run's folder, the run's copies of modules are in use."""
    peek = Parser("", add_help=False)
    peek.add_argument(CONFIG.flag, type=Path, action="append", default=[])
    if len(paths := peek.parse_known_args(argv)[0].config) > 1:
        raise UsageError("--config takes one file.")
    path = paths[0] / NAME if paths and paths[0].is_dir() else next(iter(paths), None)
    file, config = ExperimentFile(path), None
    with suppress(UsageError):
        config = path and read_config(path.parent)
    if path is None or config is None:
        yield file
        return
    file.of_a_run = path
    with code_as_trained(path.parent, config):
        yield file


def text_for(spec: RunSpec, env_seed: int, init_from: str | None) -> str:
    """A run's experiment.yml. The preset's values are written out, and files are named by their copies."""
    flags = spec.options | SETTINGS
    copies = zip(find_variants(spec.settings["variant"]), spec.sources.variants, strict=True)
    variant = "+".join(found.name if found.is_built_in else copy for found, copy in copies)
    values = {name: plain(x, flags[name]) for name, x in spec.given.items() if name not in _NOT_REPEATED}
    values |= {"seed": spec.settings["seed"], "env_seed": env_seed} | ({"init_from": init_from} if init_from else {})
    return _text({"env": values["env"], "variant": variant} | values)


def note_resumed(folder: Path, config: Mapping[str, Any], step: int) -> None:
    """Give a run's file the total and the callbacks that it goes on with."""
    with suppress(UsageError, OSError):  # it has none
        values = to_builtin_containers(read_document(folder / NAME, _WHAT))
        now = {"total_timesteps": config["settings"]["total_timesteps"], "callback": config["command"]["callback"]}
        new = {name: x for name, x in now.items() if x != values.get(name, SETTINGS[name].default)}
        changed = "".join(f", and {each['what']} changed at step {each['step']}" for each in config.get("changes", ()))
        if new or step:
            with atomic_write(folder / NAME) as file:
                file.write(
                    _text(values | new, f"A repeat may differ: it was resumed at step {step}{changed}.").encode()
                )


def plain(text: Any, flag: Setting) -> Any:
    """A number or a boolean where the text is one, so that YAML shows it without quotes."""
    return value if type(value := flag.read(text)) in (bool, int, float) else text


def _text(values: Mapping[str, Any], *notes: str) -> str:
    notes = ("To repeat this run: ppo-lab train --config THIS_FILE --runs-dir ANOTHER_FOLDER", *notes)
    return "".join(f"# {note}\n" for note in notes) + as_yaml(values)


def _axis(flag: Setting, value: Any) -> list[Any]:
    """A sweep's values of a flag. A flat list is one value if the flag's values are lists, as `net_arch`'s are."""
    if not isinstance(value, list):
        return [value]
    if flag.many and not any(isinstance(each, list) for each in value):
        return [value]
    with suppress(UsageError):
        is_flat = not any(isinstance(each, (list, dict)) for each in value)
        if is_flat and all(isinstance(flag.read(each), (list, tuple)) for each in (value, *value[:1])):
            return [value]
    if not value:
        raise UsageError(f"{flag.name} has no values.")
    return value


def _replaced_by(given: Mapping[str, Any]) -> Iterator[str]:
    """The file's keys that would otherwise win over a flag of another name."""
    yield from (name for flag in given for name in _REPLACES.get(flag, ()))
    for text in given.get("search", ()):
        yield text.partition("=")[0].strip(" -").replace("-", "_")
    for flag, names in (
        ("policy_kwargs", {key: name for name, key in POLICY_KEYWORDS.items()}),
        ("variant_kwargs", None),
    ):
        texts = given.get(flag, [])
        for text in texts if isinstance(texts, list) else [texts]:
            keys = SETTINGS[flag].read(text) or ()
            yield from keys if names is None else (names[key] for key in keys if key in names)
