"""Every setting of a run: its default, its check, its help and how its flag is read. Imports neither torch nor SB3."""
