"""Checks the address of a server, and makes and reads the keys that any address but loopback needs."""

import ipaddress
import os
import re
from contextlib import suppress
from pathlib import Path

from zmq import auth

from ppo_lab.errors import UsageError


def endpoint(address: str, has_keys: bool, insecure: bool) -> str:
    """The address as ZeroMQ takes it. No name is looked up, so only `localhost` and numbers count as loopback."""
    parts = re.fullmatch(r"(?:tcp://)?(\[[0-9a-fA-F:.]+\]|[\w.*-]+):(\d{1,5}|\*)", str(address))
    if parts is None or (parts[2] != "*" and int(parts[2]) > 65535):
        raise UsageError(f"An address is tcp://HOST:PORT, not {address!r}.")
    host, loopback = "127.0.0.1" if parts[1] == "localhost" else parts[1], False
    with suppress(ValueError):
        loopback = ipaddress.ip_address(host.strip("[]")).is_loopback
    if not (loopback or has_keys or insecure):
        raise UsageError(
            f"{address} is not loopback, so it needs keys, which `ppo-lab serve --make-keys DIR` makes. To go without, "
            "pass --insecure to serve, and --remote-insecure (insecure=True) to its client."
        )
    return f"tcp://{host}:{parts[2]}"


def make_keys(folder: Path) -> None:
    if any(folder.glob("*.key*")):
        raise UsageError(f"{folder} has keys already.")
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    mask = os.umask(0o077)
    try:
        for name in ("server", "client"):
            auth.create_certificates(folder, name)
    finally:
        os.umask(mask)


def read_key(folder: str | os.PathLike[str], name: str) -> tuple[bytes, bytes]:
    """The public key and the secret one, which is empty in a `.key` file."""
    path = Path(folder, name)
    try:
        public, secret = auth.load_certificate(path)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read the key {path}: {error}") from None
    if len(public) != 40 or (name.endswith("_secret") and len(secret or b"") != 40):
        raise UsageError(f"The key {path} is damaged.")
    return public, secret or b""
