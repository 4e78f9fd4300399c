"""The engine that captures `eager`'s functions, on any backend of `ppo_lab.capture`. Start at `engine.py`."""
