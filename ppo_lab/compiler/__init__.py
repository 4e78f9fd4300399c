"""A compiler from a trace of torch's operators to a program that a CPU runs without Python or torch's dispatcher.

No machine code is made for a function. A fixed set of kernels, the primitives, is compiled once for each install, and a
program is a table of calls to them. An operator that they cannot express stays a call of torch.

Start at `passes.compile_trace`, which runs the passes in order. `steps.py` has the types that they hand each other.
`primitives/` has the kernels and their interpreter, `threads.py` runs them on several cores, and `jit.py` compiles and
caches them with Numba. This package imports nothing else of ours.
"""
