"""Training. `iteration.py` shows one iteration from top to bottom, and is the place to start.

`model.py` says what this package reads of the model, and `trainer.py` holds what lasts from one iteration to the next.
"""
