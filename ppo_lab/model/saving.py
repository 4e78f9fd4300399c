"""Model files that plain SB3 loads too."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv

from ppo_lab.core.catalog import find_variants
from ppo_lab.core.errors import UsageError, describe
from ppo_lab.core.options import options_of
from ppo_lab.core.recipe import Recipe
from ppo_lab.core.settings import OWN_SETTINGS
from ppo_lab.core.variant import Variant
from ppo_lab.engines.device import device_for_engine
from ppo_lab.model.wiring import Wiring
from ppo_lab.storage.model_file import NEEDS_VARIANT, Extras, Place, read_extras, write_model

Self = TypeVar("Self", bound="Saving")

_PLAIN_SETTINGS = [name for name in OWN_SETTINGS if not name.startswith("variant")]
_PRIVATE = ("_asked_device", "_recipe", "_recipe_for", "_optimizers", "_device_note", "_unclaimed", "_gradient_steps")


class Saving(Wiring):
    _unclaimed: Extras | None = None
    """What was loaded for a variant that is not at hand. It is saved again as it came."""
    _loading: Extras | None = None
    """Our part of the file, while SB3's `load` runs."""
    _told_of_variant = False
    _TRANSIENT = (*Wiring._TRANSIENT, "_loading", "_told_of_variant")

    def save(self, path: Place, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        extras, recipe = self._extras(), self._recipe
        states: dict[str, Any] = {}
        if recipe.actor_changes:
            states = {NEEDS_VARIANT: {}}
            if not self._told_of_variant:
                self._told_of_variant = True
                warnings.warn(
                    f"The variant {recipe.name} changes the policy's {', '.join(recipe.actor_changes)}, so this model "
                    "loads only with that variant, and not in plain SB3.",
                    stacklevel=3,
                )
        elif recipe.changes_layers:  # plain SB3 gets the actor, with a critic that it can load
            extras.state["parameters"], states = self.get_parameters(), recipe.stock.with_actor_of(self.policy)
        write_model(path, lambda file: super(Saving, self).save(file, exclude, include), extras, states)

    @classmethod
    def load(
        cls: type[Self],
        path: Place,
        env: GymEnv | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """As SB3's. Keywords override saved settings; a variant that came from a path or a class needs `variant=`."""
        extras = read_extras(path, custom_objects)
        kwargs = {name: value for name, value in (custom_objects or {}).items() if name in OWN_SETTINGS} | kwargs
        settings = {name: extras.settings[name] for name in _PLAIN_SETTINGS if name in extras.settings}
        if "engine" in settings and not _can_run(settings["engine"], device):
            settings["engine"] = "auto"
        variant = (given := kwargs.pop("variant", None)) or _saved_variant(extras)
        if variant is not None:
            accepted = {name for found in find_variants(variant) for name in options_of(found.kind)}
            options = {name: value for name, value in extras.options.items() if name in accepted}
            kwargs |= {"variant": variant, "variant_kwargs": options | (kwargs.get("variant_kwargs") or {}) or None}
            if (
                "policy_kwargs" in kwargs and extras.settings
            ):  # SB3 compares them with the saved ones, defaults included
                defaults = Recipe(variant, kwargs["variant_kwargs"]).decider("policy_defaults").policy_defaults()
                kwargs["policy_kwargs"] = defaults | kwargs["policy_kwargs"]
        elif extras.settings:
            _check_without_variant(extras)
            kwargs |= {"variant": Variant, "variant_kwargs": None, "_unclaimed": extras}
        kwargs = settings | kwargs | {"_loading": extras}
        model = super().load(path, env, device, custom_objects, print_system_info, force_reset, **kwargs)
        model._loading, changes = None, model._recipe.actor_changes
        if given is None and changes != extras.settings.get("actor_changes", changes):
            raise UsageError(
                f"The variant {model._recipe.name} now changes the policy's {', '.join(changes)}, and did not when "
                "this model was saved. Pass the variant as it was, or pass variant= to go on with the new one."
            )
        if model._unclaimed is None:
            model._restore(extras)
        return model

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        if isinstance(load_path_or_dict, dict):
            return self._set_parameters(load_path_or_dict, self._loading or Extras(), exact_match)
        extras = read_extras(load_path_or_dict)
        parameters = load_from_zip_file(load_path_or_dict, device=device, load_data=False)[1]
        self._set_parameters(parameters, extras, exact_match)
        self._restore(extras)

    def _set_parameters(self, parameters: dict[str, Any], extras: Extras, exact_match: bool) -> None:
        recipe, saved = self._recipe, extras.settings
        if exact_match and (missing := set(saved.get("actor_changes", ())) - set(recipe.actor_changes)):
            raise UsageError(
                f"This model was trained with the variant {saved['variant']!r}, which changed the policy's "
                f"{', '.join(sorted(missing))}. The variant {recipe.name} does not, so it would be another policy."
            )
        if recipe.changes_layers:
            parameters = extras.state.get("parameters", parameters)
        parameters = {name: state for name, state in parameters.items() if name != NEEDS_VARIANT}
        if saved and "actor_changes" not in saved and "policy.optimizer" in parameters:  # an older file
            older = parameters["policy.optimizer"]
            parameters["policy.optimizer"] = self._optimizers.fitted_state(self.policy.optimizer, older)
        try:
            super().set_parameters(parameters, exact_match)
        except RuntimeError as error:
            if not saved:
                raise
            # SB3's `load` would forgive some missing weights, and go on with a policy that is partly untrained.
            raise UsageError(
                f"The weights of this model, trained with the variant {saved['variant']!r}, do not fit the policy. "
                f"If that variant changed its layers, pass it again as variant=. {describe(error)}"
            ) from error

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *OWN_SETTINGS, *_PRIVATE, *self._TRANSIENT]

    def _require_variant(self) -> None:
        if self._variant_was_changed():
            raise UsageError(
                "A model keeps the variant and options that it was made with. To change them, pass them to load."
            )
        if self._unclaimed is not None:
            raise UsageError(
                f"This model was trained with the variant {self._unclaimed.settings['variant']!r}, which was not "
                "found by name. To train on, pass its file or class again: PPO.load(path, env, variant=...)."
            )

    def _extras(self) -> Extras:
        settings = {name: getattr(self, name) for name in _PLAIN_SETTINGS}
        if (kept := self._unclaimed) is not None:
            return Extras(kept.settings | settings, kept.options, kept.state)
        recipe = self._recipe
        settings |= {"variant": recipe.name, "variant_by_name": all(found.by_name for found in recipe.found)}
        settings["actor_changes"] = recipe.actor_changes
        tensors = {name: tensor.detach() for name, tensor in recipe.tensors().items()}
        state = {"variant": tensors, "optimizers": self._optimizers.state_dict()}
        return Extras(settings, self._recipe_for[1], state)

    def _restore(self, extras: Extras) -> None:
        self._recipe.restore(extras.state.get("variant", {}))
        self._optimizers.load_state_dict(extras.state.get("optimizers", {}))


def _saved_variant(extras: Extras) -> str | None:
    """The saved name, if it finds a variant here. It is never taken for a path."""
    name = extras.settings.get("variant")
    if not extras.settings.get("variant_by_name") or not isinstance(name, str) or ".py" in name:
        return None
    try:
        find_variants(name)
    except UsageError:
        return None
    return name


def _check_without_variant(extras: Extras) -> None:
    name, changes = extras.settings.get("variant"), extras.settings.get("actor_changes")
    advice = "Pass its file or class again: PPO.load(path, variant=...)."
    if changes:
        raise UsageError(f"This model needs the variant {name!r}, which changes its {', '.join(changes)}. {advice}")
    if changes is None:
        warnings.warn(
            f"This file does not say whether its variant {name!r} changed the policy. If it did, this is another "
            f"policy. {advice}",
            stacklevel=3,
        )


def _can_run(engine: str, device: torch.device | str) -> bool:
    try:
        device_for_engine(engine, device)
    except UsageError:
        return False
    return True
