"""Engines run the networks. `interface.py` says what one must do, and `selector.py` picks one for each stage.

There are two classes. Read `eager.py` first: it is plain torch, and `captured/` replays its functions.
"""
