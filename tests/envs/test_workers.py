"""Workers fail loudly and leave nothing behind."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import ppo_lab
from tests.helpers import ROOT, SMALL
from tests.toys import Noise

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

PARENT = """
import signal, sys, time, numpy as np, ppo_lab
from tests.toys import Noise
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
class Slow(Noise):
    def step(self, action):
        print("stepping", flush=True)
        time.sleep(600)
env = ppo_lab.make_env(Slow, 2, backend="workers", n_workers=2)
print(*(worker.process.pid for worker in env._pool.workers), flush=True)
env.reset()
env.step(np.zeros(2))
"""


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def pids(env):
    return [worker.process.pid for worker in env._pool.workers]


def failing(how):
    class Failing(Noise):
        def step(self, action):
            if action == 2:
                how()
            return super().step(action)

        def modules(self):
            return set(sys.modules)

    return ppo_lab.make_env(Failing, 4, backend="workers", n_workers=2)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (lambda: 1 / 0, r"Environment 3 raised ZeroDivisionError: division by zero"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL while in environment 3"),
        (lambda: os._exit(7), "status 7 while in environment 3"),
    ],
)
def test_a_failure_names_the_environment_and_the_cause(how, message):
    env = failing(how)
    env.reset()
    with pytest.raises(RuntimeError, match=message):
        env.step(np.array([0, 0, 0, 2]))
    assert not any(map(alive, pids(env)))
    with pytest.raises(RuntimeError, match="closed"):
        env.step(np.zeros(4))
    env.close()


def test_a_worker_killed_between_steps_is_reported():
    env = failing(None)
    env.reset()
    os.kill(pids(env)[0], signal.SIGKILL)
    with pytest.raises(RuntimeError, match="environments 0, 1 was killed by SIGKILL"):
        env.step(np.zeros(4))


def test_a_factory_that_raises_is_reported():
    with pytest.raises(RuntimeError, match=r"Environment \d raised TypeError.*nonsense"):
        ppo_lab.make_env("CartPole-v1", 2, backend="workers", env_kwargs={"nonsense": 1})


def test_workers_import_no_torch_and_hold_several_environments():
    with closing(failing(None)) as env:
        assert len(pids(env)) == 2
        assert not {"torch", "stable_baselines3"} & env.env_method("modules")[0]


def test_closing_frees_processes_and_memory():
    def held():
        return Path("/proc/self/maps").read_text().count("memfd:ppo-lab"), len(os.listdir("/proc/self/fd"))

    before, env = held(), failing(None)
    env.reset()
    env.step_async(np.zeros(4))
    assert held() > before
    env.close()
    assert held() <= before
    assert not any(map(alive, pids(env)))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_its_parent(number):
    with subprocess.Popen(
        [sys.executable, "-c", PARENT], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as parent:
        workers = list(map(int, parent.stdout.readline().split()))
        assert b"stepping" in parent.stdout.readline()
        parent.send_signal(number)
        parent.wait(30)
        deadline = time.monotonic() + 30
        while any(map(alive, workers)) and time.monotonic() < deadline:
            time.sleep(0.1)
    assert len(workers) == 2
    assert not any(map(alive, workers))


def test_memory_that_cannot_be_had_gets_a_message(monkeypatch):
    monkeypatch.setattr("ppo_lab.envs.multiprocess.pool.open_memory", lambda: os.open("/dev/full", os.O_RDWR))
    with pytest.raises(ValueError, match=r"shared memory.*No space left"):
        failing(None)


def test_without_memfd_a_temporary_file_serves(monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    with closing(failing(None)) as env:
        assert env.reset().shape == (4, 3)


def test_a_failure_does_not_wait_for_a_slower_worker_and_ends_its_children():
    class Mixed(Noise):
        def start_child(self):
            return subprocess.Popen(["sleep", "600"]).pid

        def step(self, action):
            return time.sleep(600) if action == 0 else 1 / 0

    env = ppo_lab.make_env(Mixed, 2, backend="workers", n_workers=2)
    children = env.env_method("start_child")
    with pytest.raises(RuntimeError, match="Environment 1 raised"):
        env.step(np.array([0, 1]))
    time.sleep(0.5)
    assert not any(map(alive, children))


@pytest.mark.parametrize("moment", ["before sending", "in the middle of a reply", "after a reply"])
def test_learning_goes_on_after_an_interrupt_at_any_moment(moment, monkeypatch):
    with closing(ppo_lab.make_env("CartPole-v1", 2, backend="workers", n_workers=1)) as env:
        model, channel = ppo_lab.PPO("MlpPolicy", env, **SMALL).learn(32), env._pool.workers[0].channel
        receive = channel.receive

        def interrupted(*_):
            if moment != "before sending":
                receive() if moment == "after a reply" else os.read(channel.descriptor, 2)
            raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(channel, "send" if moment == "before sending" else "receive", interrupted)
            with pytest.raises(KeyboardInterrupt):
                model.learn(32, reset_num_timesteps=False)
        model.set_random_seed(5)
        model.learn(32, reset_num_timesteps=False)
    assert np.array_equal(model.rollout_buffer.observations[0], ppo_lab.make_env("CartPole-v1", 2, seed=5).reset())
