"""A run's evaluations: the last one, and those on the way that find its best model."""

from __future__ import annotations

import logging
import math
from contextlib import nullcontext
from typing import Any

from stable_baselines3.common.type_aliases import GymEnv

from ppo_lab.core.errors import describe
from ppo_lab.core.sandbox import Generators
from ppo_lab.envs.recipe import recipe_of
from ppo_lab.model.parallel import Parallel
from ppo_lab.model.playing import MAX_STEPS, env_like, normalized_as, play, seed_for, summary
from ppo_lab.storage.run_folder import RunFolder

log = logging.getLogger("ppo_lab")


class Evaluating(Parallel):
    def _why_no_evaluation(self, eval_env: GymEnv | None, in_mid_run: bool) -> str | None:
        assert self.env is not None
        recipe = recipe_of(self.env)
        if eval_env is None and recipe is None:
            return "another environment like the training one cannot be made; use make_env, or pass eval_env"
        if eval_env is None and in_mid_run and "remote" in (recipe or ()):
            return "remote environments are busy with training; pass eval_env"
        return None

    def _evaluate(self, run: RunFolder, episodes: int, eval_env: GymEnv | None, keep_best: bool) -> dict[str, Any]:
        assert self.env is not None
        seed, normalizer, generators = (
            seed_for(self.seed, episodes),
            self.get_vec_normalize_env(),
            Generators(self.device),
        )
        source = env_like(self.env, episodes) if eval_env is None else nullcontext(self._wrap_env(eval_env))
        with run.episodes.paused(), source as env, normalized_as(normalizer, env):
            found = summary(play(self, env, episodes, seed), seed) | {"timesteps": int(self.num_timesteps)}
            if env.unwrapped is self.env.unwrapped:  # its episodes are no longer training's
                self._last_obs = None
        generators.restore()  # making an environment may draw from them
        if found["cut"]:
            log.warning("%d episodes of the evaluation were cut after %d steps.", found["cut"], MAX_STEPS)
        run.events.add(
            {"eval/mean_reward": found["return"], "eval/mean_ep_length": found["length"]}, found["timesteps"]
        )
        if keep_best and found["return"] > run.config.get("best", {}).get("return", -math.inf):
            run.write(lambda folder: self.save(folder / "best_model.zip"))
            run.save_normalizer(normalizer, "best_")
            run.note(best=found)
        return found

    def _final_evaluation(
        self, run: RunFolder, episodes: int, eval_env: GymEnv | None, keep_best: bool
    ) -> dict[str, Any]:
        """A failure here is noted, and takes nothing from the run."""
        if (reason := self._why_no_evaluation(eval_env, False) if episodes else "eval_episodes is 0") is not None:
            return {"skipped": reason}
        try:
            found = self._evaluate(run, episodes, eval_env, keep_best)
        except Exception as error:
            log.warning("The final evaluation failed: %s", describe(error))
            return {"skipped": f"it failed with {describe(error)}"}
        run.events.add({"eval/final_return": found["return"]}, found["timesteps"])
        return found
