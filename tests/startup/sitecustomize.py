"""Python runs this in each process that a test starts. Collecting garbage took a third of such a short process."""

import atexit
import gc

gc.set_threshold(20_000, 5, 5)
atexit.register(gc.freeze)
