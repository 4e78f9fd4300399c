"""Whole training on a CPU, beside the peers. Only that form rewrites the docs: --quick and --against print a table."""

import argparse
import sys
from collections.abc import Sequence

from benchmarks.common import cores
from benchmarks.speed import against, peers, quick


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    against.add_arguments(parser)
    parser.add_argument("--against", metavar="COMMIT", help="race an earlier commit by turns, in place of the peers")
    parser.add_argument("--quick", action="store_true", help="race one row of each workload, in a few turns")
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the Python that has the peers")
    args = parser.parse_intermixed_args(arguments)
    if args.against is None and not args.quick:
        if args.threads:
            parser.error("--threads needs --quick or --against. The full benchmark tries one thread and all.")
        peers.run(args.workloads, args.peers)
        return 0
    source = None if args.against is None else against.source_or_exit(parser, args.against)
    return (quick.run if args.quick else against.run)(source, args.workloads, args.threads or cores())


if __name__ == "__main__":
    sys.exit(main())
