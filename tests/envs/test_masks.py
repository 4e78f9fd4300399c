"""Action masks from each source, on each kind of environment. `Masked` raises if a forbidden action is taken."""

import logging
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

import ppo_lab
from ppo_lab import UsageError, make_env
from ppo_lab.envs.multiprocess.pool import WorkerPool
from tests.cli.helpers import lab
from tests.envs.tensor.toys import Counting, GearedWalk
from tests.files import config
from tests.helpers import GRAPHS, SMALL, Hooks, device_of, gap, vec
from tests.toys import BOX, VECTOR, Masked, Noise

pytestmark = pytest.mark.usefixtures("auto_is_eager")
SOURCES = ["method", "info", "observation"]


def masked(env, policy=None, **settings):
    is_dict = isinstance(getattr(env, "single_observation_space", env.observation_space), spaces.Dict)
    settings = SMALL | {"action_masks": True, "engine": "eager", "device": "cpu"} | settings
    return ppo_lab.PPO(policy or ("MultiInputPolicy" if is_dict else "MlpPolicy"), env, **settings)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("backend", ["sync", pytest.param("workers", marks=pytest.mark.slow)])
def test_our_backends_train_as_sb3s_does_and_serve_contribs_evaluation(backend, source):
    make, settings = partial(Masked, source=source), {"max_mult": 2, "tail": "pause"}
    with closing(make_env(make, 3, backend=backend)) as env:
        assert env.has_attr("action_masks")
        model = masked(env, **settings).learn(100)
        assert gap(model, masked(vec(make, 3), **settings).learn(100)) == 0
        assert len(evaluate_policy(model, env, 9, deterministic=False, return_episode_rewards=True)[0]) == 9


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("mode", AutoresetMode)
def test_gymnasiums_vector_environments_train_as_single_ones_do(mode, source):
    make = partial(Masked, source=source)
    assert gap(masked(SyncVectorEnv([make] * 2, autoreset_mode=mode)).learn(96), masked(vec(make)).learn(96)) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "source"), [(partial(SubprocVecEnv, start_method="fork"), "method"), (AsyncVectorEnv, "info")]
)
def test_so_do_other_libraries_processes(kind, source):
    make = partial(Masked, source=source)
    with closing(kind([make] * 2)) as env:
        assert gap(masked(env).learn(96), masked(vec(make)).learn(96)) == 0


@pytest.mark.slow
def test_workers_send_masks_with_the_step(monkeypatch):
    with closing(make_env(Masked, 3, backend="workers")) as env:
        model, calls, call = masked(env).learn(48), [], WorkerPool.call
        monkeypatch.setattr(WorkerPool, "call", lambda *args, **named: calls.append(args[1]) or call(*args, **named))
        model.learn(96, reset_num_timesteps=False)
        assert calls == ["visit"]  # at the end, for what the wrappers have learnt
        env.env_method("set_wrapper_attr", "allowed", [np.arange(5) == 2])
        assert np.array(env.env_method("action_masks")).tolist() == [[False, False, True, False, False]] * 3


@pytest.mark.parametrize("wrap", [VecNormalize, partial(VecFrameStack, n_stack=3)])
def test_a_mask_in_the_observation_is_read_raw(wrap):
    model = masked(wrap(VecNormalize(env := vec(partial(Masked, source="observation")))))
    allowed = []
    model.learn(32, Hooks(lambda callback: allowed.append([each.allowed[0] for each in env.envs])))
    np.testing.assert_equal(model.rollout_buffer.action_masks[1:], allowed[:-1])


def test_the_method_comes_before_the_info():
    class Both(Masked):
        def with_new_mask(self, observation, info):
            return super().with_new_mask(observation, {"action_mask": np.ones(5, bool)})

    assert not masked(Both()).learn(16).rollout_buffer.action_masks.all()


def test_contribs_wrapper_gives_masks():
    env = ActionMasker(inner := Noise(), lambda env: [False, True, True])
    masked(env).learn(48)
    assert set(map(int, inner.received)) == {1, 2}


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(0, 99), st.booleans())
def test_predict_never_takes_a_forbidden_action(counts, seed, deterministic):
    env = Masked(VECTOR, spaces.MultiDiscrete(counts))
    model, observation = masked(env, seed=seed), env.reset(seed=seed)[0]
    with torch.no_grad():
        model.policy.action_net.bias.normal_(0, 1000)
    for _ in range(5):
        allowed = env.allowed
        action = model.predict(observation, deterministic=deterministic, action_masks=env.action_masks())[0]
        assert all(mask[taken] for mask, taken in zip(allowed, action, strict=True))
        observation = env.step(action)[0]


class Scaled(ActorCriticPolicy):
    def extract_features(self, obs, features_extractor=None):
        return 2 * super().extract_features(obs, features_extractor)


class Tempered(ppo_lab.Variant):
    def action_distribution(self, latent):
        return torch.distributions.Categorical(logits=self.policy.action_net(latent) / 2)

    def setup(self, policy):
        self.policy = policy


@pytest.mark.parametrize("engine", GRAPHS)
@pytest.mark.parametrize(
    "settings",
    [{"policy": Scaled}, {"variant": Tempered}, {"variant": "ppg", "variant_kwargs": {"aux_every": 1}}],
    ids=["subclass", "distribution", "phase"],
)
def test_a_users_policy_and_distribution_are_masked_on_every_engine(settings, engine):
    settings = settings | {"device": device_of(engine)}
    ours, eager = (masked(vec(Masked), engine=name, **settings).learn(64) for name in (engine, "eager"))
    assert gap(ours, eager) < 1e-4
    assert ours.predict(np.zeros((20, 3)), action_masks=[np.arange(5) == 3] * 20)[0].tolist() == [3] * 20


def test_a_variant_sees_the_masks_and_a_masked_distribution():
    seen = []

    class Reads(ppo_lab.Variant):
        def surrogate(self, batch):
            seen.append((batch.action_masks, batch.distribution.probs, batch.old_distribution.probs))
            return super().surrogate(batch)

    masked(vec(Masked), variant=Reads).learn(32)
    masks, *probs = seen[-1]
    assert not masks.all()
    assert all(torch.equal(each > 0, masks) for each in probs)


class Spoilt(Masked):
    def current_mask(self):
        good = super().current_mask()
        return good if self.bad is False or self.calls <= 4 else self.bad

    bad = False


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.zeros(5, bool), "environment 1 at step 8 allows no action"),
        (np.ones(4, bool), r"environment 1 at step 8 has shape \(4,\), and Discrete\(5\) needs shape \(5,\)"),
        ([0, 1, 2, 3, 4], "environment 1 at step 8 must hold booleans"),
        ([0, -np.inf, 0, 0, 0], "environment 1 at step 8 must hold booleans"),
        (None, "no action mask for environment 1 at step 8"),
    ],
    ids=["empty", "short", "indices", "logits", "none"],
)
def test_a_bad_mask_names_its_environment_and_step(bad, message):
    env = vec(Spoilt)
    env.envs[1].bad = bad
    with pytest.raises(UsageError, match=message):
        masked(env).learn(32)


class Closing(Counting):
    """In the second replica, nothing is allowed after four steps."""

    width = 2

    def action_masks(self, state):
        return (state["t"] < 4).expand(-1, self.width)


def test_so_does_one_of_a_tensor_environment():
    with pytest.raises(UsageError, match="environment 1 at step 8 allows no action"):
        masked(make_env(Closing, 2, backend="tensor")).learn(32)
    with pytest.raises(UsageError, match=r"environment 0 at step 0 has shape \(3,\)"):
        masked(make_env(type("Wide", (Closing,), {"width": 3}), 2, backend="tensor"))


def test_the_check_of_a_tensor_environment_takes_allowed_actions():
    env = make_env(GearedWalk, 100, backend="tensor")  # a forbidden gear would give NaN, which the check refuses
    assert np.sum(env.env_method("action_masks")) == 200


def test_masks_that_cannot_be_had_or_used_are_an_error():
    with pytest.raises(UsageError, match="offers no masks"):
        masked(Noise()).learn(16)
    with pytest.raises(UsageError, match="need discrete actions"):
        masked(Noise(VECTOR, BOX))
    with pytest.raises(UsageError, match="one mask for each of the 2 observations"):
        masked(Masked()).predict(np.zeros((2, 3)), action_masks=np.ones(5))


def test_a_mask_may_have_a_row_for_each_dimension_but_not_for_each_choice():
    model, rows = masked(Masked(VECTOR, spaces.MultiBinary(3))), np.array([[0, 1], [1, 0], [0, 1]])
    assert model.predict(np.zeros(3), action_masks=rows)[0].tolist() == [1, 0, 1]
    with pytest.raises(UsageError, match=r"has shape \(2, 3\)"):
        model.predict(np.zeros(3), action_masks=rows.T)


def test_a_property_is_not_taken_for_the_method():
    with pytest.raises(UsageError, match="must be a method"):
        masked(type("Holds", (Noise,), {"action_masks": np.ones(3, bool)})()).learn(16)


def test_the_models_own_environment_serves_contribs_evaluation():
    model = masked(Masked(source="info")).learn(16)
    assert np.isfinite(evaluate_policy(model, model.get_env(), 5, deterministic=False)[0])


def test_the_flag_without_masks_makes_no_folder(here, capsys):
    assert lab("train --env CartPole-v1 --action-masks") == 2
    assert "offers no masks" in capsys.readouterr().err
    assert not any(here.iterdir())


def test_masks_that_are_off_get_one_hint(caplog):
    with caplog.at_level(logging.WARNING, "ppo_lab"):
        masked(Noise(), action_masks=False).learn(16)
        assert "masks" not in caplog.text
        masked(gymnasium.make("Taxi-v4"), action_masks=False).learn(32).learn(32)
    assert caplog.text.count("offers action masks") == 1


@pytest.mark.parametrize("kind", [MaskableEvalCallback, EvalCallback])
@pytest.mark.parametrize("env", ["Taxi-v4", Masked], ids=["info", "method"])
def test_either_callback_evaluates_with_masks(kind, env):
    callback = kind(make_env(env, 2), eval_freq=16, n_eval_episodes=3, deterministic=False, verbose=0)
    masked(make_env(env, 2)).learn(32, callback)
    assert callback.last_mean_reward >= -200  # a forbidden action costs 10 in Taxi, and raises in the other


def test_predict_needs_masks_except_in_contribs_class():
    observation = Masked().reset()[0]
    with pytest.raises(ppo_lab.UsageError, match="predict needs action_masks="):
        masked(vec(Masked)).predict(observation)
    assert ppo_lab.MaskablePPO("MlpPolicy", Masked()).predict(observation)[0] in range(5)


class StrictTaxi(gymnasium.Wrapper):
    def step(self, action):
        taxi = self.unwrapped
        assert taxi.action_mask(taxi.s)[action], "a forbidden action was taken"
        return super().step(action)


@pytest.mark.slow
def test_every_command_keeps_to_taxis_masks(here):
    task = "--env Taxi-v4 --wrappers tests.envs.test_masks:StrictTaxi --n-envs 2 --n-steps 128 --name taxi"
    assert lab(f"train {task} --action-masks --total-timesteps 512 --eval-every 256 --eval-episodes 2") == 0
    run = here / "runs" / "Taxi-v4" / "taxi" / "seed-0"
    assert config(run)["settings"]["action_masks"] is True
    assert config(run)["evaluation"]["return"] >= -200  # a forbidden pickup would cost 10
    assert lab(f"resume {run} --total-timesteps 768") == lab(f"eval {run} --episodes 2 --sample") == 0
    assert lab(f"record {run} --episodes 1 --sample --out taxi.npz") == 0
    assert set(np.load("taxi.npz")["rewards"]) <= {-1, 20}
