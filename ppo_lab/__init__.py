"""PPO Lab: a fast drop-in PPO for Stable-Baselines3, with variants chosen by name."""

from typing import TYPE_CHECKING

from ppo_lab.errors import Diverged, UsageError
from ppo_lab.utils.imports import lazy_exports

if TYPE_CHECKING:
    from ppo_lab.algorithm import PPO
    from ppo_lab.analysis.loading import load_runs
    from ppo_lab.cli.main import main
    from ppo_lab.contrib import MaskablePPO, RecurrentPPO
    from ppo_lab.envs.make import make_env
    from ppo_lab.variant.batch import Batch
    from ppo_lab.variant.phase import Phase, Update
    from ppo_lab.variant.rollout import Rollout
    from ppo_lab.variant.variant import Variant

__version__ = "0.1.0"
__all__ = [
    "PPO",
    "Batch",
    "Diverged",
    "MaskablePPO",
    "Phase",
    "RecurrentPPO",
    "Rollout",
    "Update",
    "UsageError",
    "Variant",
    "load_runs",
    "main",
    "make_env",
]

__getattr__ = lazy_exports(
    __name__,
    PPO="algorithm",
    load_runs="analysis.loading",
    MaskablePPO="contrib",
    RecurrentPPO="contrib",
    Batch="variant.batch",
    Rollout="variant.rollout",
    Phase="variant.phase",
    Update="variant.phase",
    Variant="variant.variant",
    make_env="envs.make",
    main="cli.main",
    envs="envs",
)
