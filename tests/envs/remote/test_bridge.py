import signal
import threading
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import gymnasium
import numpy as np
import pygame
import pytest
import stable_baselines3 as sb3
import zmq
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays, scalar_dtypes

import ppo_lab
from benchmarks.speed import bridge
from ppo_lab.envs import RemoteVecEnv, partial_step
from ppo_lab.envs.remote import wire
from ppo_lab.envs.remote.access import endpoint, make_keys
from ppo_lab.envs.remote.server import MAX_REQUEST_BYTES, Server
from ppo_lab.errors import RemoteError, UsageError
from tests.cli.helpers import lab
from tests.files import config, episodes
from tests.helpers import CASES, SMALL, gap
from tests.processes import started
from tests.toys import HYBRID, VECTOR, Masked, Noise, numbers

pytestmark = pytest.mark.slow

SPACES = {name: case[1:3] for name, case in CASES.items() if "sde" not in name} | {
    "tuple": (spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-1, 1, (2,))]), spaces.Discrete(3, start=-1)),
    "grids": (spaces.MultiDiscrete([[2, 3], [4, 5]]), spaces.MultiBinary([2, 2])),
}


@contextmanager
def serving(source="CartPole-v1", n=2, keys=None, **keywords):
    server, stop = (
        Server(partial(ppo_lab.make_env, source, n, **keywords), "tcp://127.0.0.1:0", keys),
        threading.Event(),
    )

    def loop():
        while not stop.is_set():
            server.answer(0.01)

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield server.address
    finally:
        stop.set()
        thread.join()
        server.close()


def untimed(outcome):
    for info in outcome[3]:
        info.get("episode", {}).pop("t", None)
        info["TimeLimit.truncated"] = bool(info["TimeLimit.truncated"])
    return outcome


def works(address, **keywords):
    with closing(RemoteVecEnv(address, **keywords)) as env:
        env.reset()
        return env.step(np.zeros(2, int))[1].tolist() == [1, 1]


@pytest.mark.parametrize("name", SPACES)
def test_two_servers_step_as_local_environments_do(name):
    make, masks = partial(Noise, *SPACES[name]), np.random.default_rng(0)
    with serving(make, 2) as one, serving(make, 1) as other, closing(RemoteVecEnv([one, other])) as remote:
        local = ppo_lab.make_env(make, 3, seed=5)
        assert (remote.observation_space, remote.action_space) == SPACES[name]
        remote.seed(5)
        assert np.array_equal(numbers(remote.reset()), numbers(local.reset()))
        ends = 0
        for step in range(60):
            actions, mask = np.array([local.action_space.sample() for _ in range(3)]), masks.random(3) < 0.5
            outcomes = [env.step(actions) if step % 2 else partial_step(env, actions, mask) for env in (remote, local)]
            assert data_equivalence(*map(untimed, outcomes), exact=True)
            assert data_equivalence(remote.reset_infos, local.reset_infos, exact=True)
            ends += outcomes[0][2].sum()
        assert ends > 3


@pytest.mark.parametrize("make", [sb3.PPO, partial(ppo_lab.PPO, max_mult=2, tail="pause")], ids=["sb3", "ours"])
def test_training_ends_on_the_same_bytes_for_each_client(make):
    local = make("MlpPolicy", ppo_lab.make_env("CartPole-v1", 2), device="cpu", **SMALL).learn(200)
    with serving() as address:
        for _ in range(2):
            with closing(RemoteVecEnv(address)) as env:
                assert gap(make("MlpPolicy", env, device="cpu", **SMALL).learn(200), local) == 0


def test_pong_ends_on_the_same_bytes_and_episodes():
    found = bridge.both_ways(seed=0, n_envs=2, steps=256, frames=400, n_steps=64, batch_size=64, n_epochs=1)
    assert found["same_weights"]
    assert found["same_episodes"]
    assert found["episodes"] >= 2


def test_the_command_line_trains_evaluates_and_resumes_on_servers(here, capsys):
    assert pygame.surfarray.pixels3d  # it loads lazily, which two servers' threads would race to do
    with serving() as one, serving() as other:
        line = f"train --env CartPole-v1 --remote {one} {other} --normalize --frame-stack 2"
        line += " --n-steps 16 --total-timesteps 128 --name a"
        assert lab(line, "--env", "Acrobot-v1") == 2
        assert "it has 'CartPole-v1'" in capsys.readouterr().err
        assert lab(line, "--eval-every", "64") == 2
        assert lab(line) == 0
        assert lab("resume runs/CartPole-v1/a/seed-0 --total-timesteps 256") == 0
        assert lab("record runs/CartPole-v1/a/seed-0 --video a.gif") == 0
    found = config(here / "runs/CartPole-v1/a/seed-0")
    assert (found["timesteps"], found["settings"]["env"], len(found["evaluation"]["returns"])) == (
        256,
        "CartPole-v1",
        10,
    )
    assert episodes(here / "runs/CartPole-v1/a/seed-0")


def test_a_second_client_is_refused_until_the_first_has_gone():
    with serving() as address:
        first = RemoteVecEnv(address)
        first.reset()
        with pytest.raises(RemoteError, match=f"{address} answers: It has a client already"):
            RemoteVecEnv(address)
        assert first.step(np.zeros(2, int))[1].tolist() == [1, 1]
        for refused in (lambda: first.env_method("close"), lambda: first.set_attr("gravity", 0)):
            with pytest.raises(UsageError, match="A client cannot"):
                refused()
        first._servers[0]._drop()  # as if it had been killed
        threading.Event().wait(0.5)
        assert works(address)


def test_servers_whose_spaces_differ_are_refused():
    with serving() as one, serving("Acrobot-v1") as other:
        with pytest.raises(UsageError, match=f"The spaces differ: {other} has"):
            RemoteVecEnv([one, other])
        assert works(one)


def test_the_server_outlasts_bad_requests():
    with serving() as address, zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 30_000
        socket.connect(address)

        def ask(*frames):
            socket.send_multipart(frames)
            return wire.decode_reply(socket.recv_multipart()[1]).get("error")

        def say(request):
            return ask(wire.VERSION, wire.encode(request))

        assert "must be ppo-lab/1" in ask(b"ppo-lab/2", b"")
        assert "malformed" in say({"op": "env_method", "name": "close"})
        assert "hello first" in say(wire.Render())
        assert say(wire.Hello()) is None
        assert "reset before" in say(wire.Step(wire.pack(np.zeros(2, int))))
        assert "2 seeds" in say(wire.Reset([1], [{}]))
        assert say(wire.Reset([1, 2], [{}, {}])) is None
        assert "shape (2,)" in say(wire.Step(wire.pack(np.zeros(3, int))))
        assert "outside" in say(wire.Step(wire.pack(np.array([0, 2]))))
        assert "booleans" in say(wire.Step(wire.pack(np.zeros(2, int)), [1, 0]))
        assert "cannot have the type" in say(wire.Step(wire.Ext(1, wire.encode(["|O8", [1], bytes(8)]))))

        @given(st.binary(min_size=12, max_size=60))
        def noise(data):
            assert "malformed" in ask(wire.VERSION, data)

        noise()
        with socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            socket.send_multipart([wire.VERSION, bytes(2 * MAX_REQUEST_BYTES)])
            assert monitor.poll(30_000)
            socket.disable_monitor()
        threading.Event().wait(0.5)
        assert works(address)


def test_an_environments_error_reaches_the_client():
    class Broken(gymnasium.Wrapper):
        def step(self, action):
            raise OverflowError("too fast")

    with serving(lambda: Broken(gymnasium.make("CartPole-v1"))) as address:
        for _ in range(2):
            with pytest.raises(RemoteError, match=f"{address} answers: OverflowError: too fast"):
                works(address)


def test_only_the_right_keys_are_let_in(tmp_path):
    for name in ("right", "wrong", "stranger"):
        make_keys(tmp_path / name)
    (tmp_path / "stranger/server.key").write_bytes((tmp_path / "right/server.key").read_bytes())
    assert (tmp_path / "right/client.key_secret").stat().st_mode & 0o077 == 0
    with serving(keys=tmp_path / "right") as address:
        for keys in (None, tmp_path / "wrong", tmp_path / "stranger"):
            with pytest.raises(RemoteError, match=f"{address} has refused the connection"):
                RemoteVecEnv(address, keys=keys)
        assert works(address, keys=tmp_path / "right")


@pytest.mark.parametrize("address", ["tcp://*:1", "0.0.0.0:1", "tcp://[::]:1", "127.0.0.1.example:1", "eth0:1"])
def test_any_address_but_loopback_needs_keys_or_the_flag(address):
    with pytest.raises(UsageError, match="is not loopback"):
        endpoint(address, has_keys=False, insecure=False)
    assert endpoint(address, True, False) == endpoint(address, False, True) == "tcp://" + address.removeprefix("tcp://")


def test_the_address_must_be_named(capsys):
    assert [lab("serve --env CartPole-v1"), lab("serve --env CartPole-v1 --bind 5555")] == [2, 2]
    assert "tcp://HOST:PORT" in capsys.readouterr().err
    assert [endpoint(each, False, False) for each in ("localhost:1", "[::1]:1")] == [
        "tcp://127.0.0.1:1",
        "tcp://[::1]:1",
    ]


def test_a_server_that_stalls_dies_or_is_absent_is_named():
    with ExitStack() as stack:
        server = stack.enter_context(started("serve --env CartPole-v1 --n-envs 2 --bind 127.0.0.1:0"))
        address = server.stdout.readline().split()[-1]
        env = stack.enter_context(closing(RemoteVecEnv(address, timeout=2)))
        server.send_signal(signal.SIGSTOP)
        with pytest.raises(RemoteError, match=f"{address} has not answered in 2 s"):
            env.reset()
        server.send_signal(signal.SIGCONT)
        threading.Event().wait(1)
        env = stack.enter_context(closing(RemoteVecEnv(address)))
        server.kill()
        server.wait()
        with pytest.raises(RemoteError, match=f"{address} has closed the connection"):
            env.reset()
        with pytest.raises(RemoteError, match=f"{address} cannot be reached"):
            RemoteVecEnv(address, timeout=0.2)


_NUMBERS = scalar_dtypes().filter(lambda dtype: dtype.kind in "biu" and dtype.isnative)
_LEAVES = st.none() | st.integers(-9, 9) | st.text(max_size=3) | arrays(_NUMBERS, array_shapes(min_dims=0, min_side=0))


@given(
    st.recursive(
        _LEAVES, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner), max_leaves=6
    )
)
def test_values_cross_unchanged(value):
    sent = {"value": value, "scalar": np.float32(0.1)}
    assert repr(wire.decode_reply(wire.encode(wire.pack(sent)))) == repr(sent)


def test_a_run_does_not_resume_on_servers_with_other_settings(tmp_path):
    with serving() as one, closing(RemoteVecEnv(one)) as env:
        ppo_lab.PPO("MlpPolicy", env, **SMALL).learn(32, run_dir=tmp_path, eval_episodes=0)
    other = serving(env_kwargs={"sutton_barto_reward": True})
    with (
        other as two,
        closing(RemoteVecEnv(two)) as env,
        pytest.raises(UsageError, match="servers had env_kwargs=None"),
    ):
        ppo_lab.PPO.resume(tmp_path, env)


@pytest.mark.parametrize("frames", [0, 1, 2])
@pytest.mark.parametrize("name", ["send_frames", "receive_frames"])
def test_a_client_goes_on_after_an_interrupt_in_the_middle_of_a_message(name, frames, monkeypatch):
    def interrupted(socket, message=()):
        for index in range(frames):
            socket.send(message[index], zmq.SNDMORE * (index == 0)) if message else socket.recv()
        raise KeyboardInterrupt

    with serving() as address, closing(RemoteVecEnv(address, timeout=5)) as env:
        env.reset()
        with monkeypatch.context() as patch:
            patch.setattr(f"ppo_lab.envs.remote.connection.{name}", interrupted)
            with pytest.raises(KeyboardInterrupt):
                env.step(np.zeros(2, int))
        env._servers[0]._deadline -= 60  # the user comes back a minute later
        env.seed(5)
        assert np.array_equal(env.reset(), ppo_lab.make_env("CartPole-v1", 2, seed=5).reset())


def test_there_is_no_score_on_other_servers_or_under_a_wrapper_that_learns_there(here, capsys, auto_is_eager):
    line = "train --env CartPole-v1 --n-steps 32 --n-epochs 1 --total-timesteps 64 --name"
    learning = {"wrappers": ["gymnasium.wrappers:NormalizeObservation"]}
    with serving() as plain, serving(env_kwargs={"max_episode_steps": 9}) as short, serving(**learning) as other:
        assert lab(f"{line} a --remote {plain}") == lab(f"{line} b --remote {other}") == 0
        assert lab(f"eval runs/CartPole-v1/a/seed-0 --remote {short}") == 2
        assert "The run's servers had env_kwargs=None" in capsys.readouterr().err
        assert "stays on the server" in config(here / "runs/CartPole-v1/b/seed-0")["evaluation"]["skipped"]
        for command in ("eval", "export --out p.pt2", "resume --total-timesteps 128"):
            assert lab(f"{command} runs/CartPole-v1/b/seed-0") == 2
            assert "stays on the server" in capsys.readouterr().err


def test_a_run_is_resumed_and_evaluated_on_a_server_that_has_moved(here, capsys):
    run = here / "runs/CartPole-v1/a/seed-0"
    with serving() as first, serving() as second:
        line = "train --env CartPole-v1 --n-steps 32 --n-epochs 1 --total-timesteps 64 --name a --remote"
        assert lab(line, first) == 0
        with closing(RemoteVecEnv(first)):  # it would refuse another client
            assert lab(f"eval {run} --remote {second}") == 0
            assert lab(f"resume {run} --total-timesteps 128 --remote {second}") == 0
            assert lab(f"resume {run} --total-timesteps 192") == 0
    assert config(run)["settings"]["remote"]["addresses"] == [second]


@pytest.mark.parametrize("source", ["method", "info"])
def test_masks_and_hybrid_actions_cross_with_the_step(source, monkeypatch):
    def train(env):
        settings = {"action_masks": True, "max_mult": 2, "tail": "pause", "engine": "eager"}
        return ppo_lab.PPO("MlpPolicy", env, **SMALL, **settings).learn(100)

    make, asked, decode = partial(Masked, VECTOR, HYBRID, source), [], wire.decode_request
    monkeypatch.setattr(wire, "decode_request", lambda data: asked.append(decode(data)) or asked[-1])
    with serving(make, 2) as one, serving(make, 1) as other, closing(RemoteVecEnv([one, other])) as remote:
        assert remote.action_space == HYBRID
        assert gap(train(remote), train(ppo_lab.make_env(make, 3))) == 0
    kinds = [type(request) for request in asked]
    assert kinds.count(wire.Masks) == 2 * (source == "method") < 30 < kinds.count(wire.Step)
