"""`RemoteVecEnv`, the client of `ppo-lab serve`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from ppo_lab.envs.arrays import Event, copy_out, infos_from, layout
from ppo_lab.envs.factory import is_sb3_monitor
from ppo_lab.envs.masks import METHOD, BackendWithMasks
from ppo_lab.errors import UsageError
from ppo_lab.policy.action_parts import by_part, is_hybrid
from ppo_lab.utils.imports import require_extra

_SERVED = ("env", "backend", "env_kwargs", "wrappers", "atari")


class RemoteVecEnv(BackendWithMasks):
    """The environments of one or more `ppo-lab serve`, in their order. All servers step at once.

    :param addresses: such as "tcp://127.0.0.1:5555"
    :param timeout: seconds to wait for a server, to connect and for each step
    :param keys: the folder with `client.key_secret` and `server.key`; any address but loopback needs it
    :param insecure: go beyond loopback without keys
    """

    def __init__(
        self,
        addresses: str | Sequence[str],
        *,
        timeout: float = 30.0,
        keys: str | os.PathLike[str] | None = None,
        insecure: bool = False,
    ) -> None:
        require_extra("remote", "RemoteVecEnv", "zmq", "msgspec")
        from ppo_lab.envs.remote import wire
        from ppo_lab.envs.remote.connection import ServerConnection

        addresses = [addresses] if isinstance(addresses, str) else list(addresses)
        if not addresses or len(set(addresses)) < len(addresses):
            raise UsageError("RemoteVecEnv needs one or more addresses, each of them once.")
        if not 0 < timeout < 10**6:
            raise UsageError(f"timeout must be a number of seconds above 0 and under a million, not {timeout!r}.")
        self._wire, self._servers = wire, list[ServerConnection]()
        try:
            for address in addresses:
                self._servers.append(ServerConnection(address, timeout, keys, insecure))
            counts, found = self._greet()
        except BaseException:
            self.close()
            raise
        self._spans = [slice(*ends) for ends in pairwise([0, *accumulate(counts)])]
        self._asked: list[tuple[ServerConnection, slice]] = []
        self._sent_masks: list[Any] | None = None  # once they have been asked for, they come with every reply
        self.server_seconds = 0.0
        """The time that the slowest server's environments took for the last step."""
        super().__init__(sum(counts), *found)
        self.metadata["render_fps"] = self._render_fps
        self._observations = {
            key: np.zeros((self.num_envs, *(part.shape or ())), part.dtype) for key, part in layout(found[0]).items()
        }
        remote = {
            "addresses": addresses,
            "timeout": timeout,
            "keys": keys and os.path.abspath(keys),
            "insecure": insecure,
        }
        self.made_with: dict[str, Any] = self._served | {"remote": remote}

    def reset(self) -> VecEnvObs:
        for server, span in zip(self._servers, self._spans, strict=True):
            seeds = [None if seed is None else int(seed) for seed in self._seeds[span]]
            server.send(self._wire.Reset(seeds, self._wire.pack(self._options[span])))
        for server, span in zip(self._servers, self._spans, strict=True):
            header, arrays = server.receive()
            with server.failing_as():
                self._store(span, arrays)
                self.reset_infos[span] = [header["infos"][index] for index in range(span.stop - span.start)]
                self._store_masks(span, header)
        self._was_reset = True
        self._reset_seeds()
        self._reset_options()
        return copy_out(self._observations, self.observation_space)

    def step_async(self, actions: Any, mask: np.ndarray | None = None) -> None:
        arrays, pack = by_part(self.action_space, actions), self._wire.pack
        if arrays[0].shape[:1] != (self.num_envs,):
            raise UsageError(f"actions must have a row for each of the {self.num_envs} environments.")
        self._mask = mask
        self._asked = [
            pair for pair in zip(self._servers, self._spans, strict=True) if mask is None or mask[pair[1]].any()
        ]
        for server, span in self._asked:
            own = [array[span] for array in arrays] if is_hybrid(self.action_space) else arrays[0][span]
            server.send(self._wire.Step(pack(own), None if mask is None else pack(mask[span])))

    def step_wait(self) -> VecEnvStepReturn:
        rewards, dones = np.zeros(self.num_envs, np.float32), np.zeros(self.num_envs, bool)
        events, self.server_seconds = [], 0.0
        for server, span in self._asked:
            header, arrays = server.receive()
            with server.failing_as():
                rewards[span], dones[span] = np.frombuffer(arrays[0], "<f4"), np.frombuffer(arrays[1], bool)
                self._store(span if self._mask is None else span.start + np.flatnonzero(self._mask[span]), arrays[2:])
                places = range(span.start, span.stop)
                events += [Event(places[index], dict(info), after) for index, info, after in header["events"]]
                self.server_seconds = max(self.server_seconds, header["seconds"])
                self._store_masks(span, header)
        infos = infos_from(events, self.reset_infos)
        if self._mask is None:
            self._note_infos(infos, dones)
        return copy_out(self._observations, self.observation_space), rewards, dones, infos

    def close(self) -> None:
        for server in self._servers:
            server.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        for server in self._servers:
            server.send(self._wire.Render())
        return [image for server in self._servers for image in server.receive()[0]["images"]]

    def has_attr(self, attr_name: str) -> bool:
        return self._offers_masks() if attr_name == METHOD else super().has_attr(attr_name)

    def has_mask_method(self) -> bool:
        return self._has_mask_method

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name not in ("render_mode", "observation_space", "action_space"):
            raise AttributeError(f"A remote environment does not show its attribute {attr_name!r}.")
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise UsageError("A client cannot set a remote environment's attributes. Give `ppo-lab serve` --env-kwargs.")

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        if self._answers(method_name, method_args, method_kwargs):
            return self._masks(indices)
        raise UsageError(
            "A client cannot call a remote environment's methods. It can reset, step, render and get masks."
        )

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [is_sb3_monitor(wrapper_class) for _ in self._get_indices(indices)]  # infos report episodes

    def _greet(self) -> tuple[list[int], tuple[Any, Any]]:
        """Say hello to every server. Returns each one's number of environments, and their common spaces."""
        counts, found, served = [], [], []
        self._has_mask_method = True
        self.learning_wrappers: list[str] = []
        """Those on the servers that learn how to change the observations."""
        for server in self._servers:
            server.send(self._wire.Hello())
        for server in self._servers:
            hello = server.receive()[0]
            with server.failing_as():
                counts.append(len(range(hello["n_envs"])))
                found.append(
                    tuple(self._wire.make_space(hello[name]) for name in ("observation_space", "action_space"))
                )
                if server is self._servers[0]:
                    self.render_mode, self._render_fps = hello["render_mode"], hello["render_fps"]
                self._has_mask_method &= hello.get("has_action_masks") is True  # the first release's servers do not say
                self.learning_wrappers = sorted(
                    {*self.learning_wrappers, *map(str, hello.get("learning_wrappers", ()))}
                )
                served.append({name: hello["settings"][name] for name in _SERVED})
            if found[-1] != found[0] or list(layout(found[-1][0])) != list(layout(found[0][0])):
                first = self._servers[0].address
                raise UsageError(f"The spaces differ: {server.address} has {found[-1]}, and {first} has {found[0]}.")
        # Servers may differ on purpose, and a run's config says so.
        self._served = served[0] | {"other_servers": [each for each in served if each != served[0]]}
        return counts, (found[0][0], found[0][1])

    def _call_mask_method(self) -> Sequence[Any]:
        if self._sent_masks is None:
            for server in self._servers:
                server.send(self._wire.Masks())
            headers = [server.receive()[0] for server in self._servers]
            self._sent_masks = [None] * self.num_envs
            for server, span, header in zip(self._servers, self._spans, headers, strict=True):
                with server.failing_as():
                    self._store_masks(span, header)
        return self._sent_masks

    def _latest_observations(self) -> Mapping[Any, Any]:
        return self._observations

    def _store_masks(self, span: slice, header: Mapping[str, Any]) -> None:
        if self._sent_masks is not None:
            self._sent_masks[span] = [header["action_masks"][index] for index in range(span.stop - span.start)]

    def _store(self, rows: Any, arrays: Sequence[Any]) -> None:
        for store, data in zip(self._observations.values(), arrays, strict=True):
            count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
            store[rows] = np.frombuffer(data, store.dtype.newbyteorder("<")).reshape(count, *store.shape[1:])
