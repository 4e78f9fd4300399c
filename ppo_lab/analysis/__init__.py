"""Reads stored runs and compares them: statistics, tables and curves. Imports neither torch nor SB3."""
