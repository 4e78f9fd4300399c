from ppo_lab.cli.main import run
from tests.files import write

QUICK = "--env CartPole-v1 --n-steps 32 --batch-size 32 --n-epochs 1 --total-timesteps 64"


def lab(line, *more):
    """Run a command in this process, and return its exit status."""
    try:
        run([*line.split(), *map(str, more)])
    except SystemExit as stop:
        return stop.code
    return 0


def at_step_40(folder, statement):
    """A callback's flag. Each has a module of its own, since Python keeps those that it has imported."""
    write(folder / f"{folder.name}.py", AT_STEP_40.format(statement=statement))
    return f"--callback {folder.name}:Do"


AT_STEP_40 = """
import os, shutil, signal, torch
from stable_baselines3.common.callbacks import BaseCallback
class Do(BaseCallback):
    def _on_step(self):
        if self.num_timesteps == 40:
            {statement}
        return True
"""
