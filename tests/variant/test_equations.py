"""Each built-in variant against its source's equations, worked out on a small case."""

import math
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn, tensor

import ppo_lab
from ppo_lab import UsageError
from ppo_lab.variant.combined import CombinedVariant
from tests.helpers import NEEDED_OPTIONS, Hooks, build, gap, part_of, vec
from tests.toys import Noise, Scripted


def part(name, **options):
    return CombinedVariant(name, options).parts[0]


def batch(**fields):
    given = {name: tensor(value) if isinstance(value, (list, float)) else value for name, value in fields.items()}
    return SimpleNamespace(**{"clip_range": tensor(0.2), "clip_range_vf": None, "log": lambda *_: None} | given)


def model_of(name, options=None, **settings):
    return build(**{"variant": name, "variant_kwargs": options, "engine": "eager"} | settings)


def scripted(name, options, env, n_steps, **settings):
    settings = {"n_steps": n_steps, "batch_size": n_steps, "engine": "eager", "device": "cpu", "seed": 0} | settings
    return ppo_lab.PPO("MlpPolicy", env, variant=name, variant_kwargs=options, **settings)


def test_spo_peaks_at_the_edge_of_the_trust_region():
    """r A - |A| (r - 1)^2 / 0.4 is largest at r = 1.2 for a good action, and at r = 0.8 for a bad one."""
    ratio = tensor([1.2, 0.8, 2.0], requires_grad=True)
    objective = part("spo").surrogate(batch(ratio=ratio, advantage=[2.0, -2.0, 2.0]))
    assert objective.tolist() == pytest.approx([2.2, -1.8, -1])
    assert torch.autograd.grad(objective.sum(), ratio)[0].tolist() == pytest.approx([0, 0, -8], abs=1e-5)


def test_the_dual_clip_floors_a_bad_actions_objective():
    given = batch(ratio=[5.0, 2.0, 0.5, 5.0], advantage=[-2.0, -2.0, -2.0, 2.0])
    assert part("ppo_dual_clip").surrogate(given).tolist() == pytest.approx([-6, -4, -1.6, 2.4])


def test_the_kl_penalty_is_not_clipped():
    given = batch(ratio=[2.0, 0.5], advantage=[1.0, -2.0], kl=[0.1, 0.2])
    assert part("ppo_kl_penalty", kl_coef=3).surrogate(given).tolist() == pytest.approx([1.7, -1.6])


def test_the_kl_penalty_measures_the_policy_that_the_update_ended_with():
    """In an update of one step, the KL during that step is 0."""
    model = model_of("ppo_kl_penalty", n_epochs=1, batch_size=32, learning_rate=0.01)
    before = model_of("ppo").policy
    seen = torch.as_tensor(model.learn(32).rollout_buffer.observations).reshape(32, 3)
    old, new = (each.get_distribution(seen).distribution.probs for each in (before, model.policy))
    assert model.logger.name_to_value["train/kl"] == pytest.approx(
        (old * (old / new).log()).sum().item() / 32, rel=1e-3
    )


@pytest.mark.parametrize(
    ("rate", "kl", "expected"),
    [
        (3e-3, 0.021, 2e-3),
        (3e-3, 0.019, 3e-3),
        (3e-3, 0.004, 4.5e-3),
        (3e-3, 0, 3e-3),
        (9e-3, 0.001, 1e-2),
        (1.2e-5, 1, 1e-5),
    ],
)
def test_the_rate_moves_as_rsl_rls(rate, kl, expected):
    given = batch(kl=[float(kl)], terms={"surrogate"})
    assert part("ppo_adaptive_lr", per_minibatch=True).step_learning_rate(given, tensor(rate)).item() == pytest.approx(
        expected
    )


def test_rpos_noise_is_half_of_the_first_deviation():
    for log_std, alpha in ((0, 0.5), (-2, 0.5 * math.exp(-2))):
        model = model_of("rpo", case="box", policy_kwargs={"log_std_init": log_std})
        model.policy.set_training_mode(True)
        noise = part_of(model).action_distribution(torch.zeros(5000, 64)).mean
        assert (noise.max().item(), noise.std().item()) == pytest.approx((alpha, alpha / 3**0.5), rel=0.03)
    with pytest.raises(UsageError, match=r"rpo_alpha 0.5 is over three times the policy's first deviation, 0.14"):
        model_of("rpo", {"rpo_alpha": 0.5}, case="box", policy_kwargs={"log_std_init": -2}).learn(32)


def test_betas_density_on_the_actions_bounds():
    """Beta(3, 2) has the density 12 x^2 (1 - x), which is 1.5 in the middle, and the mean 3 / 5."""
    model = model_of("ppo_beta", wrap=lambda _: vec(partial(Noise, action_space=spaces.Box(-1, 3, (1,)))))
    nn.init.zeros_(model.policy.action_net.weight)
    model.policy.action_net.bias.data = tensor([2.0, 1.0]).expm1().log()
    log_prob = part_of(model).action_distribution(torch.zeros(1, 64)).log_prob(tensor([[1.0]]))
    assert log_prob.exp().item() == pytest.approx(1.5 / 4)
    assert model.predict(np.zeros(3), deterministic=True)[0].item() == pytest.approx(-1 + 4 * 3 / 5)


def test_layer_norm_comes_before_the_activation():
    stack = model_of("ppo_layer_norm", policy_kwargs={"net_arch": [2]}).policy.mlp_extractor.policy_net
    stack[0].bias.data = tensor([5.0, 11.0])
    assert stack(torch.zeros(3)).tolist() == pytest.approx([-math.tanh(1), math.tanh(1)])


def test_popart_clips_values_in_normalised_units():
    """With a deviation of 10, a clip of 0.2 lets the value move from 100 to 102. The error is then 8, or 0.8."""
    variant = part_of(model_of("ppo_popart"))
    variant.state["std"].fill_(10)
    given = batch(values=[105.0, 101.0], old_values=[100.0, 100.0], returns=[110.0, 110.0], clip_range_vf=0.2)
    assert variant.value_loss(given).tolist() == pytest.approx([0.64, 0.81])


def test_popart_normalises_by_the_returns_moments():
    """The returns are 4, 3, 2 and 1, and so are the advantages of a critic that starts at 0."""
    model = scripted("ppo_popart", None, Scripted(4), 4, gamma=1, gae_lambda=1).learn(4)
    assert [part_of(model).state[name].item() for name in ("mean", "std")] == pytest.approx([2.5, 1.25**0.5])
    assert model.rollout_buffer.advantages.flatten() * 1.25**0.5 == pytest.approx([4, 3, 2, 1])


def test_hl_gauss_spreads_a_target_over_the_bins_as_a_gaussian():
    """With bins and a deviation of 1, the bins beside a target hold 34.1% each, and the next ones 13.6%."""
    variant = part_of(model_of("ppo_hl_gauss", {"n_bins": 10, "smoothing": 1, "value_min": -5, "value_max": 5}))
    nn.init.zeros_(variant.head.weight)
    variant.value_loss(batch(returns=[1.0], critic_latent=torch.zeros(1, 64))).backward()
    assert (0.1 - variant.head.bias.grad)[4:8].tolist() == pytest.approx([0.1359, 0.3413, 0.3413, 0.1359], abs=1e-4)
    variant.head.bias.data[7] = 100
    assert variant.state_value(torch.zeros(1, 64)).item() == pytest.approx(2.5)


def test_rnds_filter_runs_on_through_episodes_and_rollouts():
    """A constant bonus of 1 with gamma 1/2 is filtered to 1, 3/2, 7/4, 15/8, ..., whatever `n_steps` is."""
    for n_steps in (2, 4):
        model = scripted("ppo_rnd", {"bonus_gamma": 0.5}, Scripted(3), n_steps)
        part_of(model)._error = lambda inputs: torch.ones(len(inputs))
        mean, square = part_of(model.learn(4)).state["returns"].tolist()
        assert (mean, square - mean**2) == pytest.approx((49 / 32, np.var([1, 3 / 2, 7 / 4, 15 / 8])))


def test_rnd_adds_the_two_advantages_as_they_are():
    model = model_of("ppo_rnd")
    rollout = SimpleNamespace(extras={"bonus_advantages": tensor(10.0)})
    assert part_of(model).adjust_advantages(rollout, tensor(3.0)) == 16
    assert not model.normalize_advantage


def test_rnds_networks_on_images_are_the_papers():
    stacked = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    variant = part_of(model_of("ppo_rnd", case="image", wrap=lambda _: vec(partial(Noise, stacked))))
    shapes = [[tuple(x.shape) for x in each.parameters() if x.ndim > 1] for each in (variant.target, variant.predictor)]
    assert shapes[0] == [(32, 1, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3), (512, 3136)]
    assert shapes[1] == [*shapes[0], (512, 512), (512, 512)]
    torch.testing.assert_close(variant.target[-1].weight @ variant.target[-1].weight.T, 2 * torch.eye(512))
    frames = torch.arange(4, dtype=torch.uint8).view(1, 1, 4, 1, 1).expand(1, 1, 4, 84, 84)
    newest = variant._newest_frames(SimpleNamespace(next_observations=frames, dones=torch.zeros(1, 1)))
    assert (newest * 255).unique().tolist() == [3]


def test_ppgs_auxiliary_loss():
    """0.5 (2 - 5)^2 + 3 * 0.1."""
    variant = part_of(model_of("ppg", {"clone_coef": 3}))
    assert variant.head.weight.norm().item() == pytest.approx(0.1)
    variant.head.bias.data += 2
    given = batch(actor_latent=torch.zeros(1, 64), extras={"aux_targets": tensor([5.0])}, kl=[0.1])
    assert variant.aux_loss(given).item() == pytest.approx(4.8)


def test_ppgs_auxiliary_phase_clips_neither_values_nor_gradients():
    """A clip of 0 leaves the policy phase without any effect."""
    settings = {"clip_range_vf": 1e-9, "max_grad_norm": 0.0, "policy_kwargs": {"optimizer_class": torch.optim.SGD}}
    clipped = model_of("ppg", {"aux_every": 1}, **settings).learn(32)
    assert gap(clipped, model_of("ppg", {"aux_every": 1}, **settings | {"clip_range_vf": None}).learn(32)) == 0
    assert clipped.logger.name_to_value["train/aux_grad_clip_fraction"] == 0 < gap(clipped, model_of("ppg", **settings))


class Costly(Scripted):
    """Each episode costs one less than the one before, from 30."""

    def step(self, action):
        return *super().step(action)[:4], {"cost": 30 - (self.steps - 1) // self.length if self.t == 1 else 0}


def test_the_multiplier_is_a_softplus_that_adam_trains_from_one():
    model, found = scripted("ppo_lagrangian", {"cost_limit": 27}, Costly(4), 4), []
    model.learn(4 * 9, Hooks(end=lambda _: found.append(part_of(model).state["multiplier"].item())))
    parameter, expected = tensor(math.log(math.e - 1), requires_grad=True), []
    adam = torch.optim.Adam([parameter], 0.05)
    for cost in range(30, 21, -1):
        adam.zero_grad()
        (-parameter * (cost - 27)).backward()
        adam.step()
        expected.append(nn.functional.softplus(parameter).item())
    assert found == pytest.approx(expected, rel=1e-4)


def test_the_lagrangians_objective():
    """(surrogate - m r A_cost) / (1 + m) with m = 3. The reward's advantages are standardised, and r is not clipped."""
    variant = part_of(model_of("ppo_lagrangian", wrap=lambda _: vec(partial(Noise, has_cost=True))))
    variant.state["multiplier"].fill_(3)
    rollout = SimpleNamespace(valid=tensor([True, True]))
    assert variant.adjust_advantages(rollout, tensor([10.0, 30.0])).tolist() == [-0.25, 0.25]
    given = partial(batch, ratio=[2.0], extras={"cost_advantages": tensor([4.0])})
    assert variant.extra_loss(given(normalize_advantage=0.0)).item() == 6
    assert variant.extra_loss(given(normalize_advantage=1.0)).item() == 24  # then the surrogate has no 1 / 4 either


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has Muon from 2.9")
@pytest.mark.parametrize("shape", [(6, 6), (4, 9), (9, 4)])
def test_muon_steps_as_torchs_and_the_rest_as_adam(shape):
    torch.manual_seed(0)
    kind = part("ppo_muon").phases.__globals__["MuonAndAdam"]
    ours, theirs = ([torch.zeros(each, requires_grad=True) for each in (shape, (3, 3))] for _ in "ab")
    optimizers = [
        kind(ours, 0.1, (frozenset(ours[:1]), 1, 0.95)),
        torch.optim.Muon(theirs[:1], 0.1, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(theirs[1:], 0.1),
    ]
    for _ in range(3):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = other.grad = torch.randn_like(mine)
        for optimizer in optimizers:
            optimizer.step()
    assert (ours[0] - theirs[0]).norm() < 0.05 * theirs[0].norm()  # torch's computes in bfloat16
    assert torch.equal(ours[1], theirs[1])


def test_muon_takes_the_hidden_weights_at_its_own_rate():
    model = model_of("ppo_muon", {"muon_rate_factor": 0.0}, case="image")
    before = {name: each.clone() for name, each in model.policy.named_parameters()}
    still = [name for name, each in model.learn(32).policy.named_parameters() if each.equal(before[name])]
    assert still == [f"features_extractor.{name}.weight" for name in ("cnn.2", "cnn.4", "linear.0")]


def test_muons_rate_keeps_its_factor_through_a_warm_up():
    model = model_of("ppo_muon", {"muon_rate_factor": 5}, learning_rate=lambda left: 1e-6 + 1e-3 * (1 - left)).learn(64)
    groups = model._lab_parts.trainer.optimizers.state_dict()["main"]["state"]["param_groups"]
    assert [group["lr"] for group in groups] == pytest.approx([1.001e-3, 5.005e-3])


def test_the_adaptive_rate_refuses_rpos_noise():
    with pytest.raises(UsageError, match="rpo's noise counts in the KL"):
        model_of("rpo+ppo_adaptive_lr", case="box").learn(32)


@pytest.mark.parametrize(("variant", "is_recycled"), [("ppo_redo", [True, True]), ("ppo_redo+ppg", [True, False])])
def test_redo_leaves_the_units_that_another_head_may_read(variant, is_recycled):
    keywords = {"net_arch": [4, 4], "activation_fn": nn.ReLU}
    model = model_of(variant, {"redo_every": 1}, policy_kwargs=keywords, learning_rate=0.0)
    layers = model.policy.mlp_extractor.policy_net[::2]
    for layer in layers:
        layer.bias.data[1] = -99
    model.learn(32)
    assert [layer.bias[1].item() == 0 for layer in layers] == is_recycled


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_redo_recycles_a_dormant_unit_and_keeps_the_function(activation):
    keywords = {"net_arch": [4, 4], "activation_fn": activation}
    options = {"redo_every": 8, "dormant_threshold": 0.01}
    model = model_of("ppo_redo", options, policy_kwargs=keywords, learning_rate=0.0)
    (first, _, second, _), seen = model.policy.mlp_extractor.value_net, torch.rand(9, 3)
    first.bias.data, second.bias.data = tensor([0.5, -99, 0.5, 0.5]), torch.full((4,), 0.5)
    values, incoming = model.policy.predict_values(seen), first.weight.clone()
    assert model.learn(32).policy.mlp_extractor.value_net[0].bias[1] == -99  # only four steps have passed
    model.learn(32)
    assert (first.weight != incoming).all(1).tolist() == [False, True, False, False]
    assert (
        first.bias[1]
        == 0
        == second.weight[:, 1].abs().sum()
        == model.policy.optimizer.state[second.weight]["exp_avg_sq"][:, 1].sum()
    )
    torch.testing.assert_close(model.policy.predict_values(seen), values)


def test_redo_recycles_a_channel_for_all_that_read_it():
    stacked = spaces.Box(0, 255, (1, 44, 44), np.uint8)
    model = model_of(
        "ppo_redo",
        {"redo_every": 1, "dormant_threshold": 0},
        case="image",
        learning_rate=0.0,
        wrap=lambda _: vec(partial(Noise, stacked)),
    )
    policy = model.policy
    convolution, dense = policy.features_extractor.cnn[4], policy.features_extractor.linear[0]
    convolution.bias.data, dense.bias.data = torch.full((64,), 9.0), torch.full((16,), 99.0)
    convolution.bias.data[2] = dense.bias.data[5] = -999
    model.learn(32)
    assert (dense.weight == 0).all(0).nonzero().flatten().tolist() == [8, 9, 10, 11]  # a channel has 2 by 2 outputs
    assert [(head.weight == 0).all(0).nonzero().item() for head in (policy.action_net, policy.value_net)] == [5, 5]


def test_symmetry_trains_as_on_a_rollout_with_the_mirror_images_appended():
    class Appended(ppo_lab.Variant):
        def phases(self, phases, update):
            rollout = update.rollout
            seen, actions = rollout.observations.flatten(0, 1), rollout.actions.flatten(0, 1)
            data = {
                "observations": torch.cat([seen, seen * tensor([1, -1, -1])]),
                "actions": torch.cat([actions, -actions]),
            }
            same = {"advantage": rollout.advantages, "returns": rollout.returns, "old_log_prob": rollout.log_probs}
            return [
                replace(phases[0], batch_size=64, data=data | {name: x.flatten().repeat(2) for name, x in same.items()})
            ]

    settings = {
        "case": "box",
        "batch_size": 32,
        "normalize_advantage": False,
        "learning_rate": 0.1,
        "policy_kwargs": {"optimizer_class": torch.optim.SGD},
    }
    ours = model_of("ppo_symmetry", NEEDED_OPTIONS["ppo_symmetry"], **settings).learn(32)
    assert (
        gap(ours, model_of(Appended, **settings).learn(32))
        < 1e-6
        < 1e-3
        < gap(ours, model_of("ppo", **settings).learn(32))
    )


def test_the_mirror_loss_of_a_policy_whose_mean_is_constant():
    """The mean is 0.3 in the mirror too, where -0.3 is wanted."""
    options = NEEDED_OPTIONS["ppo_symmetry"] | {"mirror_coef": 2, "augment": False}
    model = model_of("ppo_symmetry", options, case="box", learning_rate=0.0)
    nn.init.zeros_(model.policy.action_net.weight)
    nn.init.constant_(model.policy.action_net.bias, 0.3)
    assert model.learn(32).logger.name_to_value["train/extra_loss"] == pytest.approx(2 * 0.6**2)


def test_the_mirror_is_given_the_environments_own_observations():
    def mirror(observations, actions):
        seen.append(observations)
        return observations, actions

    env, seen = ppo_lab.make_env("Pendulum-v1", 256, backend="tensor", seed=0, normalize=True), []
    scripted("ppo_symmetry+ppo_beta", {"mirror": mirror, "mirror_coef": 1}, env, 2, batch_size=512).learn(1)
    for given in (seen[0], seen[-1]):  # for the rollout and for the loss: a cosine and a sine
        torch.testing.assert_close(given[:, :2].norm(dim=1), torch.ones(512), atol=0.05, rtol=0)


def test_a_mirror_of_the_wrong_shape_is_named():
    with pytest.raises(UsageError, match=r"mirror must return tensors of shapes \[\(32, 3\), \(32,\)\], not \(32, 3\)"):
        model_of("ppo_symmetry", {"mirror": lambda observations, actions: observations}).learn(32)
