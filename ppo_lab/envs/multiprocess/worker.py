"""A worker process, which holds several environments. Imports neither torch nor SB3.

It is a fresh interpreter, so the user's script is not run again and needs no main guard.
"""

import os
import pickle
import random
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import cloudpickle
import gymnasium
import numpy as np

from ppo_lab.envs.arrays import Event, advance, store
from ppo_lab.envs.factory import Env, chain_of, is_monitored, wrappers_of
from ppo_lab.envs.multiprocess.transport import CALL, ECHO, PARTIAL_STEP, Channel, SharedArrays
from ppo_lab.errors import describe

_GRACE_SECONDS = 2.0

StepReply = tuple[list[Event], dict[int, Any]]
"""A step's events, and the action masks by environment."""


class Failure(NamedTuple):
    """A worker's reply when one of its environments has raised an exception."""

    env: int
    cause: str
    trace: str
    error: bytes | None
    """The exception itself, where it can be pickled."""


class Worker:
    """The environments of one worker process. Its public methods are the calls that the parent can make."""

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._envs: Any = {}
        self._shared: SharedArrays | None = None
        self._sends_masks = False
        self._generators: dict[int, np.random.MT19937] = {}
        self.current = -1

    def make(self, indices: list[int], factory: bytes, registry: dict[str, bytes]) -> list[Any]:
        warnings.filterwarnings("ignore", ".*Overriding environment")  # importing a package registers them again
        for name, spec in registry.items():
            with suppress(Exception):
                gymnasium.registry[name] = pickle.loads(spec)
        self.current = indices[0]
        make = pickle.loads(factory)
        if (seed := getattr(make, "seed", None)) is not None:
            self._seed({index: seed + index for index in indices})
        for index in self._each(indices):
            self._envs[index] = make(index)
        return [(env.observation_space, env.action_space, env.metadata) for env in self._envs.values()]

    def share(self, indices: list[int], n_envs: int) -> list[Any]:
        env: Env = self._envs[indices[0]]
        self._shared = SharedArrays(self._memory, n_envs, env.observation_space, env.action_space)
        return [None] * len(indices)

    def reset(self, indices: list[int], seeds: list[int | None], options: list[dict[str, Any]]) -> list[Any]:
        assert self._shared is not None
        infos = []
        self._seed({index: seed for index in indices if (seed := seeds[index]) is not None})
        for index in self._each(indices):
            given = {"options": options[index]} if options[index] else {}
            observation, info = self._envs[index].reset(seed=seeds[index], **given)
            store(self._shared.observations, index, observation)
            infos.append(info)
        return infos

    def step(self, actions: Any, partial: bool) -> StepReply | None:
        """None if there is nothing to send."""
        shared = self._shared
        assert shared is not None
        indices = [index for index in self._envs if shared.mask[index]] if partial else self._envs
        events = advance(self._envs, self._each(indices), actions, shared.observations, shared.rewards, shared.dones)
        masks = dict(zip(indices, self.action_masks(list(indices)), strict=True)) if self._sends_masks else {}
        return (events, masks) if events or masks else None

    def action_masks(self, indices: list[int]) -> list[Any]:
        """From the first call on, they are also sent with each step."""
        self._sends_masks = True
        return self.env_method(indices, "action_masks", (), {})

    def step_shared(self, code: str, partial: bool) -> StepReply | None:
        assert self._shared is not None
        return self.step(np.array(self._shared.actions(code)), partial)  # a copy: an environment may keep its action

    def get_attr(self, indices: list[int], name: str) -> list[Any]:
        return [self._envs[index].get_wrapper_attr(name) for index in self._each(indices)]

    def has_attr(self, indices: list[int], name: str) -> list[bool]:
        return [self._envs[index].has_wrapper_attr(name) for index in self._each(indices)]

    def set_attr(self, indices: list[int], name: str, value: Any) -> list[None]:
        return [setattr(self._envs[index], name, value) for index in self._each(indices)]  # type: ignore[func-returns-value]

    def env_method(self, indices: list[int], name: str, args: Any, kwargs: Any) -> list[Any]:
        return [self._envs[index].get_wrapper_attr(name)(*args, **kwargs) for index in self._each(indices)]

    def visit(self, indices: list[int], function: Any, arguments: Any) -> list[Any]:
        return [function(chain_of(self._envs[index]), *arguments[index]) for index in self._each(indices)]

    def is_wrapped(self, indices: list[int], kind: type | None) -> list[bool]:
        """A `kind` of None means SB3's `Monitor`. Sending the class itself would import torch here."""
        envs = [self._envs[index] for index in indices]
        if kind is None:
            return list(map(is_monitored, envs))
        return [any(issubclass(wrapper, kind) for wrapper in wrappers_of(env)) for env in envs]

    def close(self, indices: list[int] | None = None) -> list[None]:
        """Close every environment, even if one raises."""
        with ExitStack() as stack:
            while self._envs:
                stack.callback(self._envs.popitem()[1].close)
        return [None] * len(indices or ())

    def _seed(self, seeds: dict[int, int]) -> None:
        """Each environment gets its own stream of NumPy's global generator, whichever others share its worker."""
        self._generators |= {index: np.random.MT19937(seed) for index, seed in seeds.items()}
        if seeds:
            random.seed(min(seeds.values()))

    def _each(self, indices: Iterable[int]) -> Iterator[int]:
        busy: Any = {} if self._shared is None else self._shared.busy
        for index in indices:
            self.current = index
            busy[index] = True
            if index in self._generators:
                np.random.set_bit_generator(self._generators[index])  # type: ignore[attr-defined]
            try:
                yield index
            finally:
                busy[index] = False


def serve(channel: Channel, worker: Worker) -> None:
    """Answer the parent's requests until the channel closes. A step with nothing to send gets an empty reply."""
    while True:
        channel.spin()
        message = channel.receive()
        try:
            if message[:1] == ECHO:
                reply = message
            elif message[:1] == CALL:
                name, args = pickle.loads(message[1:])
                reply = cloudpickle.dumps(getattr(worker, name)(*args))
            else:
                outcome = worker.step_shared(chr(message[1]), message[:1] == PARTIAL_STEP)
                reply = b"" if outcome is None else cloudpickle.dumps(outcome)
        except (Exception, SystemExit) as error:
            reply = pickle.dumps(Failure(worker.current, describe(error), traceback.format_exc(), _pickled(error)))
        channel.send(reply)


def _pickled(error: BaseException) -> bytes | None:
    try:
        pickle.loads(data := cloudpickle.dumps(error))
    except Exception:
        return None
    return data


def _die_with(parent: int) -> None:
    """Kill this process soon after its parent. The main thread may be stuck in a step, and never see that happen."""
    while os.getppid() == parent:
        time.sleep(0.25)
    time.sleep(_GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)  # the worker leads its own group, with whatever its environments started


def main(parent: int, descriptor: int, memory: int) -> None:
    os.set_inheritable(memory, False)
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    worker = Worker(memory)
    with suppress(EOFError, OSError):
        serve(Channel(descriptor), worker)
    with suppress(Exception):
        worker.close()
