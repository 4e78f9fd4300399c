"""Helpers that know nothing of PPO: snapshots, nested observations, imports and memory."""
