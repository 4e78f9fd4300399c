"""The `Variant` class, what its hooks are given, and how variants are loaded and combined."""
