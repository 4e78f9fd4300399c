"""The primitive kernels of which every program is made, and the interpreter that calls them.

They are compiled once for all programs. `table.py` says how a kernel is called, and `library.py` lists them all.
"""
