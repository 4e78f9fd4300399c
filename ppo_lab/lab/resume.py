"""Carry a run on from its last checkpoint, or extend a finished one."""

from collections.abc import Sequence
from pathlib import Path

from ppo_lab.lab import values
from ppo_lab.lab.flags import FLAGS, REMOTE_AGAIN, Flag
from ppo_lab.lab.parser import Parser

_OWN = (
    Flag("total_timesteps", values.whole, None, "a new total; by default the run's"),
    Flag("allow_changed_variant", values.boolean, False, "go on though the variant's source has changed"),
    Flag("variant", values.text, None, "where the variant is now"),
    Flag("callback", values.wrapper, None, "in place of the run's callbacks", many=True),
    Flag("device", values.text, None, "by default the run's, if this machine has it"),
    *REMOTE_AGAIN,
    FLAGS["progress"],
)


def command(argv: Sequence[str], prog: str) -> None:
    parser = Parser(prog, __doc__)
    parser.add_argument("run", type=Path, help="the run's folder")
    asked = parser.read_values(argv, _OWN)
    from ppo_lab.lab.progress import showing_progress
    from ppo_lab.lab.running import resume

    resume(asked.pop("run"), showing_progress if asked.pop("progress") else None, **asked)
