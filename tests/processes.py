"""Commands in processes of their own."""

import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache

import psutil
import pytest

# Enters a new network namespace, raises its loopback, and runs the rest of the line.
_ISOLATED = [
    *("unshare", "--user", "--map-root-user", "--net", sys.executable, "-c"),
    "import fcntl, os, socket, struct, sys\n"
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH14x', b'lo', 0x41))\n"
    "os.execvp(sys.argv[1], sys.argv[1:])",
]
_ON_RAY = """
import sys
from ray.cluster_utils import Cluster
from ppo_lab.cli.main import run
import os
here = os.getcwd()
os.mkdir("elsewhere")
os.chdir("elsewhere")  # workers start where none of the user's files are
node = dict(num_cpus=2, num_gpus=1, include_dashboard=False, node_ip_address="127.0.0.1", object_store_memory=10**8)
cluster = Cluster(True, head_node_args=node)
os.chdir(here)
try:
    run([*sys.argv[1:], "--ray", cluster.address])
finally:
    cluster.shutdown()
"""


@cache
def _can_isolate():
    try:
        return subprocess.run([*_ISOLATED, "true"], capture_output=True).returncode == 0
    except OSError:
        return False


def isolated(*command):
    """The command, with nothing but loopback to reach."""
    if not _can_isolate():
        pytest.skip("needs a network namespace with only loopback, and none can be made here")
    return [*_ISOLATED, *map(str, command)]


def on_ray(line):
    """Run a command on a cluster of its own."""
    command = isolated(sys.executable, "-c", _ON_RAY, *line.split())
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr


@contextmanager
def started(line, *more):
    command = [sys.executable, "-m", "ppo_lab", *line.split(), *map(str, more)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
