"""Models and environments that SB3 trains, though they hold infinities, arrays for numbers, or need real data."""

import functools
import sys

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import MultiInputActorCriticPolicy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize

import ppo_lab
from ppo_lab.envs import TensorEnv
from ppo_lab.errors import Diverged, TrainingError
from tests.cli.helpers import QUICK, lab
from tests.files import config, write
from tests.helpers import ENGINES, EXACT, GRAPHS, SMALL, Hooks, against_sb3, build, device_of, gap, vec, weights
from tests.toys import Noise, Scripted


def mask_an_action(model):
    with torch.no_grad():
        model.policy.action_net.bias[2] = -torch.inf


def assert_same_weights(one, other):
    assert torch.allclose(weights(one), weights(other), atol=1e-5)  # an infinity is close to itself


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("case", ["discrete", "multi_discrete"])
def test_a_logit_of_minus_infinity_masks_its_action(case, engine):
    assert_same_weights(*against_sb3({"engine": engine}, case=case, prepare=mask_an_action))


class ReverseKl(ppo_lab.Variant):
    def extra_loss(self, batch):
        return torch.distributions.kl_divergence(batch.distribution, batch.old_distribution) + batch.kl


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("case", ["discrete", "multi_discrete"])
def test_a_masked_logit_is_as_good_as_a_very_low_one_in_a_kl(case, engine):
    models = []
    for low in (-torch.inf, -1e4):
        model = build(case=case, variant=ReverseKl, engine=engine)
        model.policy.action_net.bias.data[2] = low
        models.append(model.learn(64))
        model.policy.action_net.bias.data[2] = 0
    assert gap(*models) < 1e-5


def test_a_nan_beside_a_masked_logit_is_still_noticed():
    model = build(n_epochs=1, batch_size=32)
    mask_an_action(model)
    bias = model.policy.action_net.bias
    model.policy.optimizer.register_step_post_hook(lambda *_: bias.data[:1].fill_(torch.nan))
    with pytest.raises(Diverged, match=r"action_net\.bias"):
        model.learn(32)
    assert bias.tolist() == [0, 0, -torch.inf]


class Entities(Noise):
    """Three entities, of which exactly one or two are present."""

    def __init__(self):
        super().__init__(spaces.Dict(x=spaces.Box(-1, 1, (3, 2)), present=spaces.MultiBinary(3)))

    def valid(self, outcome):
        outcome[0]["present"][[0, 2]] = 0, 1
        return outcome

    def reset(self, **kwargs):
        return self.valid(super().reset(**kwargs))

    def step(self, action):
        return self.valid(super().step(action))


class MaskedPolicy(MultiInputActorCriticPolicy):
    def extract_features(self, observations, features_extractor=None):
        self.allowed = observations["present"].bool() & (observations["present"][:, :1] == 0)
        return super().extract_features(observations, features_extractor)

    def _get_action_dist_from_latent(self, latent):
        return self.action_dist.proba_distribution(self.action_net(latent).masked_fill(~self.allowed, -torch.inf))


class MeanOfPresent(BaseFeaturesExtractor):
    """With `strict`, it gives NaN for any observation that the environment cannot make."""

    def __init__(self, space, strict=False):
        super().__init__(space, 2)
        self.strict = strict

    def forward(self, observations):
        present = observations["present"] * (1 - self.strict * observations["present"][:, :1])
        return (observations["x"] * present[..., None]).sum(1) / present.sum(1, keepdim=True)


def on_entities(kind=ppo_lab.PPO, policy="MultiInputPolicy", ours=None, **keywords):
    own = {"features_extractor_class": MeanOfPresent, "features_extractor_kwargs": keywords} if keywords else {}
    settings = SMALL | {"device": "cpu"} | (ours or {})
    return kind(policy, vec(Entities), policy_kwargs=own, **settings)


def test_a_policy_that_needs_real_observations_is_split_into_actor_and_critic():
    model = on_entities(policy=MaskedPolicy, ours={"variant": "ppo_split_optim"}).learn(64)
    critic = {*model.policy.mlp_extractor.value_net.parameters(), *model.policy.value_net.parameters()}
    assert set(model._lab_parts.trainer.optimizers._made["critic"].optimizer.state) == critic
    assert set(model.policy.optimizer.state) == set(model.policy.parameters()) - critic


@pytest.mark.parametrize("engine", ["eager", *GRAPHS])
@pytest.mark.parametrize("strict", [False, True])
def test_made_up_observations_give_no_false_reason(strict, engine, caplog):
    device = {"device": device_of(engine)}
    ours = on_entities(ours=device | {"engine": engine}, strict=strict).learn(96)
    assert gap(ours, on_entities(sb3.PPO, ours=device, strict=strict).learn(96)) < 1e-5
    assert not caplog.text


NEEDS_AN_ENDING = """
import ppo_lab
class Mine(ppo_lab.Variant):
    def advantages(self, rollout):
        assert rollout.rewards.any()
        return super().advantages(rollout)
"""


def test_a_variant_that_only_fails_on_made_up_data_trains_from_the_command_line(here):
    write(here / "mine.py", NEEDS_AN_ENDING)
    assert lab(f"train {QUICK} --variant mine.py --name a") == 0
    settings = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "seed": 0, "variant": "mine.py"}
    alone = ppo_lab.PPO("MlpPolicy", "CartPole-v1", **settings).learn(64)
    assert gap(ppo_lab.PPO.load("runs/CartPole-v1/a/seed-0/model.zip"), alone) == 0


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("field", ["advantages", "returns", "observations"])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_buffer_that_is_edited_between_minibatches(in_place, field, engine):
    def edit_after_some_steps(model):
        def edit(optimizer, *_):
            model.steps = getattr(model, "steps", 0) + 1
            if model.steps % 3 != 0:
                array = getattr(model.rollout_buffer, field)
                setattr(model.rollout_buffer, field, np.negative(array, out=array if in_place else None))

        model.policy.optimizer.register_step_post_hook(edit)

    assert gap(*against_sb3({"engine": engine}, prepare=edit_after_some_steps)) < 1e-5


@pytest.mark.parametrize("engine", ENGINES)
def test_a_variant_may_replace_a_field_of_a_tensor_rollout_between_epochs(engine):
    def trained(in_place):
        class Flipping(ppo_lab.Variant):
            def after_epoch(self, phase, stats):
                buffer = model.rollout_buffer
                buffer.advantages = buffer.advantages.neg_() if in_place else -buffer.advantages

        env = ppo_lab.make_env("CartPole-v1", 2, backend="tensor")
        model = ppo_lab.PPO("MlpPolicy", env, variant=Flipping, engine=engine, **SMALL)
        return model.learn(64)

    assert gap(trained(True), trained(False)) == 0


def test_an_untested_sb3_gets_one_warning(monkeypatch):
    monkeypatch.setattr(sb3, "__version__", "2.91.0")
    with pytest.warns(UserWarning, match="this is 2.91.0") as caught:
        build(), build()
    assert len(caught) == 1


@pytest.mark.parametrize("ours", [EXACT, *({"engine": name} for name in ("cpu_graph", "rehearsal"))], ids=str)
@pytest.mark.parametrize("wrap", [np.array, torch.tensor])
def test_arrays_and_tensors_serve_as_numbers(wrap, ours, tmp_path):
    numbers = {"ent_coef": 0.25, "vf_coef": 0.75, "learning_rate": 2**-10, "clip_range": 0.125, "max_grad_norm": 0.5}
    numbers |= {"gamma": 0.875, "gae_lambda": 0.75, "target_kl": 0.5, "n_epochs": 2, "n_steps": 16}
    model = build(**ours, **{name: wrap(value) for name, value in numbers.items()}).learn(64, run_dir=tmp_path)
    assert gap(model, build(sb3.PPO, **numbers).learn(64)) < 1e-6
    assert config(tmp_path)["settings"].items() >= numbers.items()
    assert ppo_lab.PPO.load(tmp_path / "model.zip", build().env).learn(32).gamma == 0.875


def test_a_tensor_that_a_callback_changes_in_place_is_followed():
    def prepare(model):
        model.ent_coef = torch.tensor(0.5)

    def halve():
        return Hooks(start=lambda hooks: hooks.model.ent_coef.mul_(0.5))

    assert gap(*against_sb3(prepare=prepare, callback=halve)) < 1e-5
    with pytest.raises(ValueError, match="gamma must be"):
        build(gamma=np.array([0.9, 0.8]))


class RangeFinder(Noise):
    def __init__(self):
        super().__init__(spaces.Box(0, np.inf, (3,)))

    def step(self, action):
        observation, *rest = super().step(action)
        assert np.isfinite(action).all()
        return np.where(observation > 2, np.float32(np.inf), observation), *rest


class RangeFinders(TensorEnv):
    observation_space, action_space, max_episode_steps = spaces.Box(0, np.inf, (3,)), spaces.Discrete(3), 5

    def initial_state(self, n, generator):
        return torch.rand(n, 3, generator=generator, device=generator.device)

    def observe(self, state):
        return state.masked_fill(state > 0.7, torch.inf)

    def transition(self, state, action, generator):
        return self.initial_state(len(state), generator), action.float(), action > 5


class Clamping(FlattenExtractor):
    def forward(self, observations):
        return observations.clamp(max=5)


class NotClamping(FlattenExtractor):
    pass


def with_extractor(kind, env, extractor, **settings):
    settings = SMALL | {"device": device_of(settings.get("engine"))} | settings
    return kind("MlpPolicy", env, policy_kwargs={"features_extractor_class": extractor}, **settings)


@pytest.mark.parametrize("engine", ["eager", *GRAPHS])
@pytest.mark.parametrize(
    "wrap", [lambda env: env, functools.partial(VecNormalize, norm_obs=False)], ids=["", "rewards"]
)
def test_an_infinite_observation_that_the_extractor_clamps_trains(wrap, engine):
    theirs = with_extractor(sb3.PPO, wrap(vec(RangeFinder)), Clamping, device=device_of(engine)).learn(96)
    assert gap(with_extractor(ppo_lab.PPO, wrap(vec(RangeFinder)), Clamping, engine=engine).learn(96), theirs) < 1e-5


@pytest.mark.parametrize("engine", ["eager", *GRAPHS])
@pytest.mark.parametrize("made", [(RangeFinder, "sync"), (RangeFinders, "tensor")], ids=["host", "tensor"])
def test_an_infinite_observation_is_named_only_if_it_does_harm(made, engine, tmp_path):
    def model(extractor, **keywords):
        env = ppo_lab.make_env(made[0], 2, backend=made[1], **keywords)
        return with_extractor(ppo_lab.PPO, env, extractor, engine=engine)

    model(Clamping).learn(64, run_dir=tmp_path)
    assert np.isfinite(config(tmp_path)["evaluation"]["return"])
    for harmed in (model(NotClamping), model(Clamping, normalize=True)):
        with pytest.raises(TrainingError, match=r"observation of environment \d has the value inf at step"):
            harmed.learn(64)
        assert weights(harmed).isfinite().all()


class SecondStartsInfinite(RangeFinders):
    def initial_state(self, n, generator):
        return (torch.arange(n, device=generator.device) == 1).float()[:, None].repeat(1, 3)


@pytest.mark.parametrize("engine", ["eager", *GRAPHS])
def test_an_infinite_first_observation_is_named_before_a_normaliser_spreads_it(engine):
    env = ppo_lab.make_env(SecondStartsInfinite, 2, backend="tensor", normalize=True)
    with pytest.raises(TrainingError, match="observation of environment 1 has the value inf at step 0"):
        with_extractor(ppo_lab.PPO, env, Clamping, engine=engine).learn(64)


class BareFloats(gym.ObservationWrapper):
    def __init__(self, truncates, in_dict):
        super().__init__(Scripted(3, truncates))
        self.in_dict = in_dict
        self.observation_space = spaces.Dict(a=Scripted.observation_space) if in_dict else Scripted.observation_space

    def observation(self, observation):
        return {"a": float(observation[0])} if self.in_dict else float(observation[0])


@pytest.mark.parametrize("in_dict", [False, True])
@pytest.mark.parametrize("truncates", [False, True])
def test_a_bare_float_trains_as_the_array_that_it_stands_for(truncates, in_dict):
    def trained(policy, make):
        return ppo_lab.PPO(policy, ppo_lab.make_env(make, frame_stack=3), **SMALL).learn(32)

    bare = trained("MultiInputPolicy" if in_dict else "MlpPolicy", lambda: BareFloats(truncates, in_dict))
    assert gap(bare, trained("MlpPolicy", lambda: Scripted(3, truncates))) == 0


def test_a_debugger_may_step_through_the_constructors():
    def add_a_variable(frame, event, _):
        """As pdb does at each stop. On Python 3.12 a comprehension's own variables have the same effect."""
        if frame.f_code.co_name == "<dictcomp>" and frame.f_back.f_code.co_name in ("__init__", "make_env"):
            frame.f_back.f_locals[f"stop_{len(frame.f_back.f_locals)}"] = None
            return add_a_variable
        return add_a_variable if frame.f_code.co_name in ("__init__", "make_env") and frame.f_locals else None

    tracer = sys.gettrace()
    sys.settrace(add_a_variable)
    try:
        model = ppo_lab.PPO("MlpPolicy", ppo_lab.make_env("CartPole-v1", 3), engine="eager", n_steps=64)
    finally:
        sys.settrace(tracer)
    assert (model.n_envs, model.n_steps) == (3, 64)


class Standardizing(FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.statistics = RunningMeanStd(shape=space.shape)

    def forward(self, observations):
        self.statistics.update(observations.numpy())
        return observations - torch.as_tensor(self.statistics.mean).float()


class Noisy(FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, observations):
        return observations + torch.randn(observations.shape, generator=self.generator)


@pytest.mark.parametrize("extractor", [Standardizing, Noisy])
def test_a_trial_leaves_no_trace_in_a_librarys_objects(extractor):
    ours, theirs = against_sb3(policy_kwargs={"features_extractor_class": extractor})
    assert gap(ours, theirs) < 1e-6


class KeepsHalf(torch.optim.Adam):
    def zero_grad(self, set_to_none=True):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.grad.mul_(0.5)


def test_an_optimizers_own_zero_grad_runs():
    ours, theirs = against_sb3(policy_kwargs={"optimizer_class": KeepsHalf, "optimizer_kwargs": {"eps": 1e-5}})
    assert gap(ours, theirs) < 1e-5
    assert "zero_grad" in ours._lab_parts.trainer.engines.reasons["update"]


@pytest.mark.parametrize(("case", "kind"), [("discrete", "Categorical"), ("box", "Normal")])
def test_a_patch_on_torchs_distribution_runs(case, kind, monkeypatch):
    entropy = getattr(torch.distributions, kind).entropy
    monkeypatch.setattr(f"torch.distributions.{kind}.entropy", lambda self: -9 * entropy(self))
    assert gap(*against_sb3(case=case)) < 1e-6


@pytest.mark.parametrize("name", ["learning_rate", "clip_range", "clip_range_vf"])
def test_a_numpy_scalar_is_a_constant_schedule(name):
    assert gap(*(build(**{name: value}).learn(32) for value in (np.float32(2**-6), 2**-6))) == 0
