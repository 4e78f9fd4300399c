"""A client's connection to one server."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import zmq

from ppo_lab.envs.remote import wire
from ppo_lab.envs.remote.access import endpoint, read_key
from ppo_lab.envs.remote.wire import receive_frames, send_frames
from ppo_lab.errors import RemoteError, describe

_REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
_BYE_SECONDS = 1.0


class ServerConnection:
    """The socket to one server, with one request under way at a time. Any failure raises `RemoteError`."""

    def __init__(self, address: str, timeout: float, keys: str | os.PathLike[str] | None, insecure: bool) -> None:
        place = endpoint(address, keys is not None, insecure)
        secrets = None if keys is None else (*read_key(keys, "client.key_secret"), read_key(keys, "server.key")[0])
        self.address, self._timeout = address, timeout
        self._answered, self._reply_pending = False, False
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._socket = socket
        socket.linger, socket.ipv6 = 0, "[" in place
        if secrets is not None:
            socket.curve_publickey, socket.curve_secretkey, socket.curve_serverkey = secrets
        self._monitor = socket.get_monitor_socket(_REFUSALS | zmq.EVENT_DISCONNECTED)
        self._poller = zmq.Poller()
        for each in (socket, self._monitor):
            self._poller.register(each, zmq.POLLIN)
        with self.failing_as("cannot be connected to"):
            socket.connect(place)

    def send(self, request: wire.Request) -> None:
        if self._socket.closed:
            raise RemoteError(f"The connection to {self.address} is closed.")
        if self._reply_pending:  # an interrupt, or another server's error, came between a request and its reply
            self._discard_replies()
        self._reply_pending, self._deadline = True, time.monotonic() + self._timeout
        # A refusal of the handshake may come before the first request has left.
        with self.failing_as("takes no more requests" if self._answered else self._why_silent(has_event=True)):
            send_frames(self._socket, [wire.VERSION, wire.encode(request)])

    def receive(self) -> tuple[dict[str, Any], list[Any]]:
        """A reply's header, and its arrays as buffers."""
        while True:
            version, *frames = self._next_message()
            if version.bytes != wire.PROBE:
                break
        self._reply_pending = False
        if version.bytes != wire.VERSION:
            raise self._lost(f"speaks {version.bytes[:20]!r}, and this client {wire.VERSION!r}")
        with self.failing_as():
            header = wire.decode_reply(frames[0].buffer)
        if "error" in header:
            raise RemoteError(f"The server at {self.address} answers: {header['error']}")
        self._answered = True
        return header, [frame.buffer for frame in frames[1:]]

    @contextmanager
    def failing_as(self, otherwise: str = "has sent a malformed reply") -> Iterator[None]:
        """A context in which any exception closes the connection, and is reported with these words about the server."""
        try:
            yield
        except Exception as error:
            raise self._lost(f"{otherwise} ({describe(error)})") from error

    def close(self) -> None:
        """Say goodbye, and wait briefly for the reply, so that the next client finds the server free."""
        if self._answered and not self._socket.closed:
            with suppress(RemoteError):
                self._timeout = _BYE_SECONDS
                self.send(wire.Bye())
                self.receive()
        self._drop()

    def _next_message(self) -> list[zmq.Frame]:
        ready = dict(self._poller.poll(max(0, round(1000 * (self._deadline - time.monotonic())))))
        if self._socket not in ready:
            raise self._lost(self._why_silent(bool(ready)))
        return receive_frames(self._socket)

    def _discard_replies(self) -> None:
        """Drop the replies that are still to come. After an interrupt, a request may be unsent and a reply half read.

        So send an empty frame, which ends any half-sent request, and then a request with a random `op`. The server's
        error quotes that `op`, and is the last reply.
        """
        token, self._deadline = os.urandom(16).hex(), time.monotonic() + self._timeout
        with self.failing_as("takes no more requests"):
            send_frames(self._socket, [b""])
            send_frames(self._socket, [wire.VERSION, wire.encode({"op": token})])
        while token.encode() not in self._next_message()[-1].bytes:
            pass

    def _why_silent(self, has_event: bool) -> str:
        if not has_event:
            what = "has not answered" if self._answered else "cannot be reached, or has not answered,"
            return f"{what} in {self._timeout:g} s"
        return "has closed the connection" if self._answered else "has refused the connection; check both sides' keys"

    def _lost(self, what: str) -> RemoteError:
        self._drop()
        return RemoteError(f"The server at {self.address} {what}.")

    def _drop(self) -> None:
        if not self._socket.closed:
            self._socket.disable_monitor()
            self._monitor.close(0)
            self._socket.close(0)
