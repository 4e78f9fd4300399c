"""The protocol's messages, and how values and spaces are encoded. A message can never name or build a Python object."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import zmq
from gymnasium import spaces
from msgspec.msgpack import Ext

from ppo_lab.errors import UsageError

VERSION = b"ppo-lab/1"
PROBE = b"ppo-lab/probe"  # a server sends this to test whether its client is still connected; clients ignore it
_ARRAY, _SCALAR, _TUPLE = 1, 2, 3
_KINDS = "biuf"
_MAX_DEPTH = 32


class Request(msgspec.Struct, tag_field="op", tag=str.lower, forbid_unknown_fields=True):
    """The base of the six requests that a client can send."""


class Hello(Request):
    """Claim the server, and ask for its spaces."""


class Reset(Request):
    """Reset all environments, with a seed and a dict of options for each."""

    seeds: list[int | None]
    options: Any


class Step(Request):
    """Step all environments, or those in `mask`."""

    actions: Any
    mask: Any = None


class Masks(Request):
    """Ask for each environment's `action_masks()`: now, and with the reply to each later reset and step."""


class Render(Request):
    """Ask for a picture of each environment."""


class Bye(Request):
    """Free the server for another client."""


def pack(value: Any, depth: int = 0) -> Any:
    """Convert a value to what MessagePack can hold. An object of any other type becomes its `repr`."""
    kind = type(value)
    if value is None or kind in (bool, float, bytes, str) or (kind is int and -(2**63) <= value < 2**64):
        return value
    if isinstance(value, (np.ndarray, np.generic)):
        if value.dtype.kind not in _KINDS:
            return pack(value.tolist(), depth + 1) if depth < _MAX_DEPTH else repr(value)
        return Ext(
            _ARRAY if isinstance(value, np.ndarray) else _SCALAR,
            encode((value.dtype.str, value.shape, value.tobytes())),
        )
    if depth < _MAX_DEPTH and (kind is dict or isinstance(value, Mapping)):
        return {key if type(key) in (str, int) else str(key): pack(item, depth + 1) for key, item in value.items()}
    if depth < _MAX_DEPTH and isinstance(value, (list, tuple)):
        items = [pack(item, depth + 1) for item in value]
        return items if isinstance(value, list) else Ext(_TUPLE, encode(items))
    return repr(value)


def _unpack(code: int, data: memoryview) -> Any:
    if code == _TUPLE:
        return tuple(msgspec.msgpack.decode(data, type=list[Any], ext_hook=_unpack))
    if code not in (_ARRAY, _SCALAR):
        raise ValueError(f"there is no extension type {code}")
    name, shape, raw = _ARRAYS.decode(data)
    if len(name) != 3 or name[1] not in _KINDS:
        raise ValueError(f"an array cannot have the type {name[:20]!r}")
    array = np.frombuffer(raw, name).reshape(shape).astype(np.dtype(name).newbyteorder("="))
    return array if code == _ARRAY else array[()]


encode = msgspec.msgpack.encode
_ARRAYS = msgspec.msgpack.Decoder(tuple[str, tuple[int, ...], bytes])
decode_request = msgspec.msgpack.Decoder(Hello | Reset | Step | Masks | Render | Bye, ext_hook=_unpack).decode
decode_reply = msgspec.msgpack.Decoder(dict[str, Any], ext_hook=_unpack).decode


def describe_space(space: spaces.Space[Any], depth: int = _MAX_DEPTH) -> dict[str, Any]:
    """`depth` is how many levels of `Dict` and `Tuple` it may have."""
    if isinstance(space, spaces.Box):
        return {"kind": "Box", "low": space.low, "high": space.high}
    if isinstance(space, spaces.Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": np.asarray(space.start, space.dtype)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"kind": "MultiDiscrete", "nvec": space.nvec, "start": space.start}
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "MultiBinary", "n": space.n if isinstance(space.n, int) else list(map(int, space.n))}
    if isinstance(space, spaces.Dict) and depth:
        return {"kind": "Dict", "parts": [[key, describe_space(part, depth - 1)] for key, part in space.spaces.items()]}
    if isinstance(space, spaces.Tuple) and depth:
        return {"kind": "Tuple", "parts": [describe_space(part, depth - 1) for part in space.spaces]}
    raise UsageError(f"The space {space} cannot be served.")


def make_space(described: Mapping[str, Any]) -> spaces.Space[Any]:
    match described:
        case {"kind": "Box", "low": low, "high": high}:
            return spaces.Box(low, high, low.shape, low.dtype)
        case {"kind": "Discrete", "n": n, "start": start}:
            typed = {} if start.dtype == np.int64 else {"dtype": start.dtype}  # older Gymnasium has no such keyword
            return spaces.Discrete(n, start=int(start), **typed)
        case {"kind": "MultiDiscrete", "nvec": nvec, "start": start}:
            return spaces.MultiDiscrete(nvec, nvec.dtype, start=start)
        case {"kind": "MultiBinary", "n": n}:
            return spaces.MultiBinary(n)
        case {"kind": "Dict", "parts": parts}:
            return spaces.Dict([(key, make_space(part)) for key, part in parts])
        case {"kind": "Tuple", "parts": parts}:
            return spaces.Tuple(map(make_space, parts))
    raise ValueError("a space of an unknown kind")


_LAST, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)


def send_frames(socket: zmq.Socket[bytes], frames: Sequence[Any]) -> None:
    """Send one message without waiting. pyzmq's `send_multipart` is slower: it works out its flags for every frame."""
    for frame in frames[:-1]:
        socket.send(frame, _MORE)
    socket.send(frames[-1], _LAST)


def receive_frames(socket: zmq.Socket[bytes]) -> list[zmq.Frame]:
    frames = [socket.recv(copy=False)]
    while frames[-1].more:
        frames.append(socket.recv(copy=False))
    return frames
