"""The `cuda_graph` and `rehearsal` engines, which capture the eager engine's functions once and then replay them.

`tracer.py` records what a function does, `hazards.py` lists what a replay could not repeat, and `audit.py` looks for
those. `graph.py` then captures the function with a `Backend`, and checks the replay against the function itself.
"""
