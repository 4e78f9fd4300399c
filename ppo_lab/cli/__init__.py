"""The `ppo-lab` command line. `main.py` is its entry point."""
