"""Serve environments to a RemoteVecEnv, or to `ppo-lab train --remote`."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from ppo_lab.cli.parser import Parser
from ppo_lab.errors import UsageError, explained
from ppo_lab.settings import readers
from ppo_lab.settings.schema import ENVIRONMENT, SETTINGS, Setting

_OWN = (
    SETTINGS["env"],
    Setting(
        "bind", readers.text, None, "the address to listen on, such as tcp://127.0.0.1:5555; port 0 takes a free one"
    ),
    Setting("keys", readers.text, None, "the folder with server.key_secret and the clients' .key files"),
    Setting("insecure", readers.boolean, False, "listen beyond loopback without keys"),
    Setting("make_keys", readers.text, None, "write a server's and a client's keys to this folder, and exit"),
    Setting("episodes", readers.text, None, "log the episodes to this CSV file"),
)
# The client normalises and stacks frames, so that each observation is sent only once.
_SERVED = tuple(flag for flag in ENVIRONMENT if flag.name not in ("normalize", "frame_stack"))


def command(argv: Sequence[str], prog: str) -> None:
    args = Parser(prog, __doc__).read_values(argv, (*_OWN, *_SERVED))
    if args["make_keys"] is None and None in (args["env"], args["bind"]):
        raise UsageError("Name the environment and the address, as in --env CartPole-v1 --bind tcp://127.0.0.1:5555.")
    from ppo_lab.utils.imports import require_extra

    require_extra("remote", "serve", "zmq", "msgspec")
    from ppo_lab.envs.remote.access import endpoint, make_keys

    if args["make_keys"] is not None:
        make_keys(Path(args["make_keys"]))
        print("The server needs server.key_secret and client.key; its client, client.key_secret and server.key.")
        return
    endpoint(args["bind"], args["keys"] is not None, args["insecure"])  # a mistake shows before torch is imported
    _serve(args)


def _serve(args: dict[str, Any]) -> None:
    from ppo_lab.envs.make import make_env
    from ppo_lab.envs.remote.server import Server
    from ppo_lab.runs.episodes import EpisodeLog

    make = partial(make_env, args["env"], **{flag.name: args[flag.name] for flag in _SERVED})
    with ExitStack() as stack:
        with explained(f"a server of {args['env']}"):
            keys = args["keys"] and Path(args["keys"])
            server = stack.enter_context(closing(Server(make, args["bind"], keys, args["insecure"])))
        if args["episodes"] is not None:
            log, steps = stack.enter_context(closing(EpisodeLog(Path(args["episodes"]), server.env))), 0

            def observe(rewards: Any, dones: Any, infos: Any, mask: Any) -> None:
                nonlocal steps
                steps += len(dones) if mask is None else int(mask.sum())
                log.observe(steps, rewards, dones, infos, mask)
                log.flush()

            server.observer = observe
        print(f"Serving {server.env.num_envs} of {args['env']} on {server.address}", flush=True)
        while True:
            server.answer()
