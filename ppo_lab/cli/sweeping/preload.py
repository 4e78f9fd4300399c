"""The process from which a sweep's runs are forked imports this, and so does once what each run would have to do.

It runs no torch operator and asks nothing about GPUs, since threads and CUDA's state do not survive a fork.
"""

import gc
from importlib import import_module

from ppo_lab.compiler.jit import load_cached_kernels

_MODULES = (
    *("ppo_lab.cli.running", "ppo_lab.cli.sweeping.local", "ppo_lab.cli.option_flags"),
    *("ppo_lab.engines.captured.compiled", "ppo_lab.engines.captured.series", "ppo_lab.envs.quick_normalizer"),
    *("torch._dynamo", "torch.profiler", "gymnasium.envs.classic_control", "tensorboard.plugins.hparams.metadata"),
)

for _name in _MODULES:
    import_module(_name)
load_cached_kernels()
gc.freeze()  # or each run's first collection would visit, and so copy, all that it has inherited
