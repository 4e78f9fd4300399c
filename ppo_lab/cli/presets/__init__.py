"""Presets: sets of flag values in YAML files of RL Zoo's format."""
