"""Serving environments to one client at a time."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import zmq
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from zmq.auth.thread import ThreadAuthenticator

from ppo_lab.envs.arrays import layout
from ppo_lab.envs.learned import Learned
from ppo_lab.envs.masks import METHOD
from ppo_lab.envs.partial import partial_step
from ppo_lab.envs.remote import wire
from ppo_lab.envs.remote.access import endpoint, read_key
from ppo_lab.envs.remote.wire import receive_frames, send_frames
from ppo_lab.envs.wrappers import end_games
from ppo_lab.errors import UsageError, describe
from ppo_lab.policy.action_parts import is_hybrid, parts_of, per_env, width_of

# Beside the actions, a request may have this many bytes.
MAX_REQUEST_BYTES = 2**20
_HEARTBEAT_MS, _SILENCE_MS = 5_000, 30_000
_UNEVENTFUL = {"TimeLimit.truncated": False}

Reply = tuple[dict[str, Any], list[np.ndarray]]
Observer = Callable[[np.ndarray, np.ndarray, Any, np.ndarray | None], None]


class Server:
    """Answers one `RemoteVecEnv` at a time.

    Each client gets new environments from `make`, so a seed means the same to all.
    """

    def __init__(
        self, make: Callable[[], VecEnv], address: str, keys: Path | None = None, insecure: bool = False
    ) -> None:
        place = endpoint(address, keys is not None, insecure)
        self.observer: Observer | None = None
        self._make, self._used, self._sends_masks = make, False, False
        self._client: bytes | None = None
        with ExitStack() as stack:
            context = stack.enter_context(zmq.Context())
            self._socket = socket = stack.enter_context(context.socket(zmq.ROUTER))
            socket.linger, socket.router_mandatory, socket.ipv6 = 0, True, "[" in place
            socket.heartbeat_ivl, socket.heartbeat_timeout = _HEARTBEAT_MS, _SILENCE_MS
            socket.sndhwm = socket.rcvhwm = 16
            if keys is not None:
                socket.curve_publickey, socket.curve_secretkey = read_key(keys, "server.key_secret")
                socket.curve_server, gate = True, ThreadAuthenticator(context)
                read_key(keys, "client.key")
                gate.start()
                stack.callback(gate.stop)
                gate.configure_curve("*", str(keys))
            self.env = make()
            stack.callback(lambda: self.env.close())
            self._spaces = (
                wire.describe_space(self.env.observation_space, 1),
                wire.describe_space(self.env.action_space),
            )
            numbers = 1 + sum(map(width_of, parts_of(self.env.action_space)))
            socket.maxmsgsize = MAX_REQUEST_BYTES + 8 * self.env.num_envs * numbers
            try:
                socket.bind(place)
            except zmq.ZMQError as error:
                raise UsageError(f"Cannot listen on {address}: {zmq.strerror(error.errno or 0)}.") from None
            self.address = socket.getsockopt_string(zmq.LAST_ENDPOINT)
            self.close = stack.pop_all().close

    def answer(self, seconds: float | None = None) -> None:
        """Wait for one request, and reply. Any error in it is sent to the client, and the server carries on."""
        if seconds is not None and not self._socket.poll(round(1000 * seconds)):
            return
        sender, *frames = [frame.bytes for frame in receive_frames(self._socket)]
        try:
            header, arrays = self._handle(sender, frames)
            body = wire.encode(wire.pack(header))
        except Exception as error:
            cause = str(error) if isinstance(error, UsageError) else describe(error)
            body, arrays = wire.encode({"error": cause[:1000].encode(errors="replace").decode()}), []
        self._send(sender, [wire.VERSION, body, *arrays])

    def _handle(self, sender: bytes, frames: list[bytes]) -> Reply:
        if len(frames) != 2 or frames[0] != wire.VERSION:
            raise UsageError(f"A request is two frames, and the first must be {wire.VERSION.decode()}.")
        try:
            request = wire.decode_request(frames[1])
        except Exception as error:
            raise UsageError(f"The request is malformed: {error}") from None
        if sender != self._client and self._client is not None and self._send(self._client, [wire.PROBE]):
            raise UsageError("It has a client already, and serves one at a time.")
        if isinstance(request, wire.Hello):
            return self._welcome(sender), []
        if sender != self._client:
            raise UsageError("A client must say hello first.")
        if isinstance(request, wire.Step):
            return self._step(request)
        if isinstance(request, wire.Reset):
            return self._reset(request)
        if isinstance(request, wire.Masks):
            self._sends_masks = True
            return self._masks(), []
        if isinstance(request, wire.Render):
            return {"images": list(self.env.get_images())}, []
        self._client = None
        return {}, []

    def _send(self, client: bytes, frames: list[Any]) -> bool:
        """Send without waiting, and return whether the client is still connected."""
        try:
            send_frames(self._socket, [client, *frames])
        except zmq.ZMQError as error:
            return error.errno != zmq.EHOSTUNREACH
        return True

    def _welcome(self, sender: bytes) -> dict[str, Any]:
        if self._used:
            self.env.close()
            self.env, self._used = self._make(), False
        env: Any = self.env
        self._client, self._sends_masks = sender, False
        return {
            "n_envs": env.num_envs,
            "observation_space": self._spaces[0],
            "action_space": self._spaces[1],
            "render_mode": env.render_mode,
            "render_fps": env.metadata.get("render_fps"),
            "settings": vars(env)["made_with"],
            "has_action_masks": env.unwrapped.has_mask_method(),
            "learning_wrappers": list(Learned.of(env).shaping),
        }

    def _reset(self, request: wire.Reset) -> Reply:
        env, options = self.env, request.options
        fits = isinstance(options, list) and all(isinstance(each, dict) for each in options)
        if not fits or not len(request.seeds) == len(options) == env.num_envs:
            raise UsageError(f"A reset needs {env.num_envs} seeds and as many dicts of options.")
        if any(seed is not None for seed in request.seeds):
            end_games(env)
        self._used, env._seeds, env._options = True, request.seeds, options
        arrays = self._rows(env.reset(), None)
        return {"infos": env.reset_infos} | self._masks(), arrays

    def _step(self, request: wire.Step) -> Reply:
        env, actions, mask = self.env, request.actions, request.mask
        if not self._used:
            raise UsageError("A client must reset before it steps.")
        actions = self._checked(actions, mask)
        start = time.perf_counter()
        observations, rewards, dones, infos = env.step(actions) if mask is None else partial_step(env, actions, mask)
        seconds = time.perf_counter() - start
        if self.observer is not None:
            self.observer(rewards, dones, infos, mask)
        events = [
            [index, info, env.reset_infos[index] if dones[index] else None]
            for index, info in enumerate(infos)
            if info.keys() != _UNEVENTFUL.keys() or dones[index]
        ]
        arrays = [rewards.astype("<f4"), dones.astype(bool), *self._rows(observations, mask)]
        return {"events": events, "seconds": seconds} | self._masks(), arrays

    def _masks(self) -> dict[str, Any]:
        return {"action_masks": list(map(np.asarray, self.env.env_method(METHOD)))} if self._sends_masks else {}

    def _checked(self, actions: Any, mask: Any) -> Any:
        """A client's actions as the environments take them. Hybrid ones come as a list with an array for each part."""
        space, parts = self.env.action_space, parts_of(self.env.action_space)
        arrays = actions if is_hybrid(space) else [actions]
        if not isinstance(arrays, list) or len(arrays) != len(parts):
            raise UsageError(f"actions must be a list of {len(parts)} arrays, one for each part of {space}.")
        for part, array in zip(parts, arrays, strict=True):
            self._check(part, array, mask)
        return per_env(space, arrays) if is_hybrid(space) else actions

    def _check(self, space: Any, actions: Any, mask: Any) -> None:
        """A discrete action out of range could crash a simulator."""
        shape = (self.env.num_envs, *(space.shape or ()))
        if not isinstance(actions, np.ndarray) or actions.shape != shape:
            raise UsageError(f"actions must be an array of shape {shape}.")
        if mask is not None and not (isinstance(mask, np.ndarray) and (mask.shape, mask.dtype) == (shape[:1], bool)):
            raise UsageError(f"mask must be an array of {shape[0]} booleans.")
        if not isinstance(space, spaces.Box):
            counted = (actions if mask is None else actions[mask]) - getattr(space, "start", 0)
            sizes = space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", 2)
            if not ((counted >= 0) & (counted < sizes)).all():
                raise UsageError(f"An action lies outside of {space}.")

    def _rows(self, observations: Any, mask: np.ndarray | None) -> list[np.ndarray]:
        """The observations to send. Those of paused environments are left out, since the client has them."""
        parts = layout(self.env.observation_space).items()
        whole = ((observations if key is None else observations[key], np.dtype(part.dtype)) for key, part in parts)
        return [
            np.ascontiguousarray(rows if mask is None else rows[mask], kind.newbyteorder("<")) for rows, kind in whole
        ]
