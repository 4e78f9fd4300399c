"""Time SB3, `eager` and `cuda_graph` on a GPU, find the bound of `device="auto"`, and run the GPU tests.

Each measurement has a process of its own, and each result or failure goes to the report as it happens. The check
installs and downloads nothing. With --rehearse it runs small, on a CPU, to show that it still works.
"""

import argparse
import sys
import time
from pathlib import Path

import torch

from benchmarks.common import machine
from benchmarks.gpu.parts import PARTS, Report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--report", type=Path, default=Path("runs/gpu-check.md"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run")
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        parser.exit(2, "error: torch finds no CUDA device. --rehearse runs this check small, on a CPU.\n")
    report, start = Report(args.report), time.monotonic()
    card = "no GPU: a rehearsal, whose times mean nothing" if args.rehearse else torch.cuda.get_device_name()
    report.write(f"# GPU check on {card}\n\ntorch {torch.__version__}, CUDA {torch.version.cuda}, {machine()}.")
    for name, part in PARTS.items():
        if name in args.only:
            part(report, args.rehearse)
    report.write(f"\nFinished in {time.monotonic() - start:.0f} s, with {report.failures} failures: {args.report}")
    sys.exit(1 if report.failures else 0)


if __name__ == "__main__":
    main()
