"""`python -m ppo_lab` is the `ppo-lab` command."""

from ppo_lab.cli.main import run

if __name__ == "__main__":
    run()
