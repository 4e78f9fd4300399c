"""Simulators that step themselves on tensors. Nothing here imports one."""
