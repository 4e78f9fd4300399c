"""The `ppo-lab` command, and the entry point of variant scripts."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import ppo_lab
from ppo_lab.cli.signals import stopping_on_signals
from ppo_lab.errors import TrainingError, UsageError, unknown
from ppo_lab.variant.loading import claim_script

# Each is a module in commands/, which is imported only when it is chosen.
_COMMANDS = {
    "train": "train one run",
    "variants": "list the variants and their options",
    "sweep": "train every combination of variants and flag values, with several seeds",
    "compare": "say whether an arm is better, with a table and curves",
    "tune": "search for the best settings, and write them as a preset",
    "eval": "evaluate a run's policy",
    "record": "save whole episodes, as arrays and as a video",
    "export": "write a run's policy for ONNX or torch.export",
    "resume": "continue a run from its last checkpoint",
    "serve": "serve environments to another machine",
    "scale": "find how many replicas of a tensor environment train fastest",
}


def main(variant: type[ppo_lab.Variant], argv: Sequence[str] | None = None) -> None:
    """Train `variant` with the flags of `ppo-lab train`, taken from the command line unless given."""
    from ppo_lab.cli.commands.train import command

    if not claim_script(variant):
        return
    with _reporting():
        command(sys.argv[1:] if argv is None else argv, os.path.basename(sys.argv[0]), variant)


def run(argv: Sequence[str] | None = None) -> None:
    """Run `ppo-lab` with these arguments, by default the command line's."""
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    with _reporting():
        if name in ("-h", "--help"):
            print(f"usage: ppo-lab COMMAND [flags]\n\n{ppo_lab.__doc__}\n\ncommands (each has its own --help):")
            print("\n".join(f"  {command:<10}{summary}" for command, summary in _COMMANDS.items()))
        elif name == "--version":
            print(f"ppo-lab {ppo_lab.__version__}")
        elif name in _COMMANDS:
            import_module(f"ppo_lab.cli.commands.{name}").command(rest, f"ppo-lab {name}")
        else:
            raise unknown("command", name, _COMMANDS)


@contextmanager
def _reporting() -> Iterator[None]:
    """Print errors and warnings as one line. A usage error exits with status 2, and a failed run with 1."""
    formatter: Callable[..., str] = warnings.formatwarning
    warnings.formatwarning = _one_line
    try:
        with stopping_on_signals():
            yield
    except (UsageError, TrainingError, OSError) as error:
        print(f"error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except UnicodeEncodeError as error:
        text = error.object[error.start : error.end]
        print(f"error: {error.encoding} cannot hold {text!a}. In such a locale, set PYTHONUTF8=1.", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt as interrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(getattr(interrupt, "status", 130))
    finally:
        warnings.formatwarning = formatter


def _one_line(message: Warning | str, *_: Any, **__: Any) -> str:
    return f"warning: {' '.join(str(message).split())}\n"
