"""Captures a function of tensors once, so that it can be replayed without running its Python code.

A replay repeats the function's operators, on the same memory. That is the same as calling the function only if it does
nothing else, and for as long as the Python values that it reads stay the same. So a `Graph`, in `graph.py`, is made in
three steps:

1. `audit.py` runs the function under the tracer of `tracer.py`, and refuses it if it meets one of `hazards.py`.
2. A `Backend` records it: `cuda.py` as a CUDA graph, `cpu.py` with our compiler, or `rehearsal.py` as a list of
   operators, which imitates a CUDA graph on a CPU. `lanes.py` finds the operators that a GPU can run side by side.
3. `comparison.py` compares a replay with the function's own results. No list of hazards is complete, so that is
   repeated for as long as the graph is used, when `schedule.py` says so.

A `Trial` undoes each of those runs. A `Guard` holds the Python values that were frozen, and a `RecaptureBudget` says
when they change too often. Nothing here knows what the functions are for.
"""
