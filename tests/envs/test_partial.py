"""Partial steps equal stepping single environments one by one."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.running_mean_std import RunningMeanStd

import ppo_lab
from ppo_lab.envs import partial_step
from ppo_lab.utils.trees import take
from tests.helpers import build, gap
from tests.toys import VECTOR, Noise

pytestmark = pytest.mark.usefixtures("auto_is_eager")
N = 3
SPACE = spaces.Dict(vector=VECTOR, image=spaces.Box(0, 255, (4, 4, 1), np.uint8))
MAKE = partial(Noise, SPACE, limit=4)
BACKENDS = {
    "sync": lambda make: ppo_lab.make_env(make, N),
    "workers": lambda make: ppo_lab.make_env(make, N, backend="workers", n_workers=2),
    "dummy": lambda make: sb3.DummyVecEnv([make] * N),
    "subproc": lambda make: sb3.SubprocVecEnv([make] * N, start_method="spawn"),
}
WRAPPERS = {
    "none": lambda env: env,
    "stack": lambda env: sb3.VecFrameStack(env, 3),
    "all": lambda env: sb3.VecTransposeImage(sb3.VecFrameStack(sb3.VecCheckNan(sb3.VecMonitor(env), True), 2)),
}
# None is an ordinary step.
MASKS = st.lists(st.none() | st.lists(st.booleans(), min_size=N, max_size=N), min_size=1, max_size=14)


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    with closing(BACKENDS[request.param](MAKE)) as env:
        yield env


def step(env, actions, mask):
    return env.step(actions) if mask is None else partial_step(env, actions, mask)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
@pytest.mark.parametrize("wrappers", WRAPPERS)
@given(masks=MASKS, seed=st.integers(0, 99))
def test_each_environment_steps_as_it_would_alone(backend, wrappers, masks, seed):
    env = WRAPPERS[wrappers](backend)
    singles = [WRAPPERS[wrappers](sb3.DummyVecEnv([MAKE])) for _ in range(N)]
    env.seed(seed)
    for index, single in enumerate(singles):
        single.seed(seed + index)
    env.reset()
    shown = [single.reset() for single in singles]
    for turn, mask in enumerate(masks):
        actions = (np.arange(N) + turn) % 3
        observations, rewards, dones, infos = step(env, actions, mask)
        for index, single in enumerate(singles):
            reward, done, info = [0], [False], [{"TimeLimit.truncated": False}]
            if mask is None or mask[index]:
                shown[index], reward, done, info = single.step(actions[index : index + 1])
            np.testing.assert_equal(take(observations, index), take(shown[index], 0))
            assert (rewards[index], dones[index]) == (pytest.approx(reward[0]), done[0])
            episode = info[0].pop("episode", None)
            np.testing.assert_equal({key: value for key, value in infos[index].items() if key != "episode"}, info[0])
            if episode:
                assert infos[index]["episode"]["l"] == episode["l"]
                assert infos[index]["episode"]["r"] == pytest.approx(episode["r"], abs=1e-5)


@pytest.mark.slow
@given(masks=MASKS)
def test_the_normaliser_counts_the_steps_taken_and_no_others(backend, masks):
    env = sb3.VecNormalize(backend, norm_obs_keys=["vector"], gamma=0.5)
    shown, observed, discounted, returns = env.reset(), RunningMeanStd(shape=(3,)), RunningMeanStd(), np.zeros(N)
    observed.update(env.old_obs["vector"])
    for mask in masks:
        before = shown
        shown, rewards, dones, _ = step(env, np.zeros(N, dtype=int), mask)
        active = np.ones(N, dtype=bool) if mask is None else np.array(mask)
        if active.any():
            observed.update(env.get_original_obs()["vector"][active])
            returns[active] = 0.5 * returns[active] + env.get_original_reward()[active]
            discounted.update(returns[active])
            returns[dones] = 0
        np.testing.assert_equal(take(shown, ~active), take(before, ~active))
        np.testing.assert_equal(take(shown, active), take(env.normalize_obs(env.get_original_obs()), active))
        np.testing.assert_allclose(rewards, env.normalize_reward(env.get_original_reward()))
        np.testing.assert_equal(vars(env.obs_rms["vector"]), vars(observed))
        np.testing.assert_equal(vars(env.ret_rms), vars(discounted))
        np.testing.assert_equal(env.returns, returns)


def test_a_mask_that_is_all_false_steps_nothing(backend):
    first = backend.reset()
    observations, rewards, dones, infos = partial_step(backend, np.zeros(N, dtype=int), [False] * N)
    np.testing.assert_equal(observations, dict(first))
    assert (rewards.tolist(), dones.tolist(), len(infos)) == ([0] * N, [False] * N, N)
    assert backend.get_attr("t") == [0] * N


def test_a_wrapper_that_we_do_not_know_is_refused_by_name():
    class Doubling(sb3.VecMonitor):
        def step_wait(self):
            observations, rewards, dones, infos = super().step_wait()
            return observations, 2 * rewards, dones, infos

    with pytest.raises(ValueError, match="Doubling cannot"):
        partial_step(sb3.VecNormalize(Doubling(sb3.DummyVecEnv([Noise]))), [0], [True])
    with pytest.raises(ValueError, match="Doubling cannot"):
        build(wrap=Doubling, max_mult=2, tail="pause")


@pytest.mark.parametrize("mask", [[True], [1, 0, 1], [[True] * N]])
def test_a_bad_mask_is_refused(mask):
    with pytest.raises(ValueError, match="3 booleans"):
        partial_step(sb3.DummyVecEnv([Noise] * N), np.zeros(N), mask)


@pytest.mark.slow
def test_pausing_trains_alike_on_every_backend():
    models = []
    for make in BACKENDS.values():
        with closing(sb3.VecFrameStack(sb3.VecNormalize(make(Noise)), 2)) as env:
            models.append(
                ppo_lab.PPO("MlpPolicy", env, n_steps=8, batch_size=8, max_mult=3, tail="pause", seed=0).learn(90)
            )
    assert max(gap(model, models[0]) for model in models) < 1e-5
