"""Masks and LSTMs against sb3-contrib, from one seed."""

import inspect
from functools import partial

import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.buffers import MaskableRolloutBuffer
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy

import ppo_lab
from tests.helpers import CUDA_GRAPH, REHEARSAL, SMALL, Hooks, device_of, gap, vec, weights
from tests.toys import BOX, IMAGE, VECTOR, Masked, Noise

PAIR = spaces.Dict(a=VECTOR, b=spaces.Discrete(3))
# A rollout has 48 samples, so the last minibatch is short, and a full one spans two or three environments.
SETTINGS = SMALL | {"batch_size": 20}


class ScaledMaskable(MaskableActorCriticPolicy):
    def extract_features(self, obs, features_extractor=None):
        return 2 * super().extract_features(obs, features_extractor)


class NeverForgets(RecurrentActorCriticPolicy):
    @staticmethod
    def _process_sequence(features, lstm_states, episode_starts, lstm):
        return RecurrentActorCriticPolicy._process_sequence(features, lstm_states, 0 * episode_starts, lstm)


def lstm(policy="MlpLstmPolicy", observations=VECTOR, actions=None, settings=(), **keywords):
    keywords = {"lstm_hidden_size": 8, "net_arch": [8]} | keywords
    return "RecurrentPPO", policy, partial(Noise, observations, actions), {"policy_kwargs": keywords} | dict(settings)


def masked(policy="MlpPolicy", observations=VECTOR, actions=None, **settings):
    return "MaskablePPO", policy, partial(Masked, observations, actions), settings


CASES = {
    "masks": masked(),
    "lstm": lstm(),
    "lstm_layers": lstm(n_lstm_layers=2, actions=BOX, settings={"batch_size": 10, "clip_range_vf": 0.1}),
    "lstm_shared": lstm(shared_lstm=True, enable_critic_lstm=False, settings={"batch_size": None}),
    "masks_multi_discrete": masked("MultiInputPolicy", PAIR, spaces.MultiDiscrete([3, 2, 4])),
    "masks_multi_binary": masked(actions=spaces.MultiBinary(3), batch_size=None),
    "lstm_gsde": lstm(actions=BOX, settings={"use_sde": True, "sde_sample_freq": 4}),
    "lstm_actor_only": lstm("MultiInputLstmPolicy", PAIR, enable_critic_lstm=False, lstm_kwargs={"bias": False}),
    "lstm_images": lstm(
        "CnnLstmPolicy", IMAGE, share_features_extractor=False, features_extractor_kwargs={"features_dim": 8}
    ),
    "masks_subclass": masked(ScaledMaskable),
    "lstm_subclass": lstm(NeverForgets),
}
ON_EVERY_ENGINE = list(CASES)[:4]


def build(package, case, **own):
    kind, policy, make, settings = CASES[case]
    return getattr(package, kind)(policy, vec(make, 3), **{"device": "cpu"} | SETTINGS | settings | own)


@pytest.mark.parametrize(
    ("case", "engine"),
    [
        *((case, "eager") for case in CASES),
        *((case, "cpu_graph") for case in list(CASES)[:-1]),
        *(pytest.param(case, "rehearsal", marks=REHEARSAL.marks) for case in ON_EVERY_ENGINE),
    ],
)
def test_two_updates_end_on_its_weights(case, engine):
    theirs = build(sb3_contrib, case).learn(96)
    ours = build(ppo_lab, case, engine=engine)
    start = weights(ours)
    ours.learn(96)
    assert gap(ours, theirs) < 2e-5 < 1e-3 < (weights(ours) - start).abs().max()
    for name, value in theirs.logger.name_to_value.items():
        assert ours.logger.name_to_value[name] == pytest.approx(value, abs=1e-4), name


@pytest.mark.parametrize("engine", [CUDA_GRAPH])
@pytest.mark.parametrize("case", list(CASES)[:7])
def test_a_gpus_graphs_end_on_the_weights_of_eager(case, engine, without_cudnn):
    one, other = (build(ppo_lab, case, engine=name, device=device_of(engine)).learn(96) for name in (engine, "eager"))
    assert gap(one, other) < 1e-4


@pytest.mark.gpu
def test_they_also_agree_with_cudnns_recurrent_layers():
    one, other = (build(ppo_lab, "lstm", engine=name, device="cuda").learn(96) for name in ("cuda_graph", "eager"))
    assert gap(one, other) < 1e-3


@pytest.mark.parametrize("case", ["masks", "masks_multi_discrete", "masks_multi_binary", "lstm_layers", "lstm_shared"])
@pytest.mark.parametrize("writer", [ppo_lab, sb3_contrib])
def test_both_open_a_file_and_train_on_alike(case, writer, tmp_path):
    build(writer, case, **({"engine": "eager"} if writer is ppo_lab else {})).learn(48).save(tmp_path / "model")
    kind, _, make, _ = CASES[case]
    theirs = getattr(sb3_contrib, kind).load(tmp_path / "model", vec(make, 3), device="cpu").learn(48)
    for ours in (getattr(ppo_lab, kind), ppo_lab.PPO):
        assert gap(ours.load(tmp_path / "model", vec(make, 3), device="cpu", engine="eager").learn(48), theirs) < 1e-5


@pytest.mark.parametrize("case", ["masks_multi_discrete", "lstm_layers"])
def test_predict_gives_its_actions_and_states(case):
    models = [build(package, case) for package in (ppo_lab, sb3_contrib)]
    env, found = models[0].env, []
    observations = env.reset()
    keywords = {"action_masks": np.stack(env.env_method("action_masks"))} if case.startswith("masks") else {}
    for model in models:
        torch.manual_seed(0)
        state = model.predict(observations, **keywords)[1]
        found.append(model.predict(observations, state, np.array([False, True, False]), **keywords))
    np.testing.assert_equal(*found)


@pytest.mark.parametrize("kind", ["MaskablePPO", "RecurrentPPO"])
@pytest.mark.parametrize("method", ["__init__", "learn"])
def test_the_signatures_are_its_own(kind, method):
    ours, theirs = (inspect.signature(getattr(getattr(each, kind), method)) for each in (ppo_lab, sb3_contrib))
    defaults = [[(each.name, each.default) for each in found.parameters.values()] for found in (ours, theirs)]
    assert defaults[0][:-1] == defaults[1]


@pytest.mark.parametrize("case", ["masks", "lstm"])
def test_its_own_update_runs_on_our_buffer(case):
    kind = CASES[case][0]
    mixed = type("Mixed", (getattr(ppo_lab, kind),), {"train": getattr(sb3_contrib, kind).train})
    ours = build(type("Package", (), {kind: mixed}), case, engine="eager").learn(96)
    assert gap(ours, build(sb3_contrib, case).learn(96)) < 1e-5


def test_a_users_maskable_buffer_runs_on_its_loop():
    class Doubled(MaskableRolloutBuffer):
        def add(self, observation, action, reward, *args, **kwargs):
            super().add(observation, action, 2 * reward, *args, **kwargs)

    assert gap(*(build(each, "masks", rollout_buffer_class=Doubled).learn(96) for each in (ppo_lab, sb3_contrib))) == 0


def test_without_use_masking_it_trains_as_its_own_does():
    settings = {"policy": "MlpPolicy", "device": "cpu"} | SETTINGS
    theirs = sb3_contrib.MaskablePPO(env=vec(Noise, 3), **settings).learn(96, use_masking=False)

    class Overriding(ppo_lab.MaskablePPO):
        def collect_rollouts(self, env, callback, rollout_buffer, n_rollout_steps, use_masking=True):
            return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps, use_masking)

    ours = Overriding(env=vec(Noise, 3), **settings, engine="eager").learn(96, use_masking=False)
    assert gap(ours, theirs) < 1e-5
    assert ours.action_masks


def test_callbacks_see_its_states():
    def seen(package, **own):
        found = []

        def note(callback):
            states = *callback.locals["lstm_states"], *callback.model._last_lstm_states
            found.append(
                torch.cat([callback.locals["episode_starts"], *(x.flatten() for pair in states for x in pair)])
            )

        build(package, "lstm", **own).learn(48, Hooks(note))
        return torch.stack(found)

    torch.testing.assert_close(seen(ppo_lab, engine="eager"), seen(sb3_contrib))


def test_squashed_actions_are_rescaled_as_predict_rescales_them():
    wide = spaces.Box(10, 20, (1,))
    settings = {"use_sde": True, "policy_kwargs": {"squash_output": True, "lstm_hidden_size": 4}, "engine": "eager"}
    model = ppo_lab.RecurrentPPO("MlpLstmPolicy", env := Noise(VECTOR, wide), **SMALL, **settings).learn(16)
    np.testing.assert_allclose(env.received, 15 + 5 * np.array(model.rollout_buffer.actions[:, 0]), rtol=1e-6)


@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
@pytest.mark.parametrize("case", ["masks", "lstm"])
def test_a_last_minibatch_of_one_sample_gives_no_nan(case):
    assert weights(build(ppo_lab, case, batch_size=47, engine="eager").learn(48)).isfinite().all()
