"""`python -m benchmarks.studies NAME ...` runs the named sweeps, or all of them."""

import sys

from benchmarks.studies.sweeps import contrib, robots, tuned, variants

if __name__ == "__main__":
    studies = {study.__name__: study for study in (variants, tuned, robots, contrib)}
    for chosen in sys.argv[1:] or studies:
        studies[chosen]()
