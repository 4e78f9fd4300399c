"""Random networks and losses train on `auto` as they do on `eager`, on inputs that keep changing."""

import math
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.nn import functional as F

import ppo_lab
from tests.helpers import SMALL, vec, weights

WIDTH = 8
POWERS = [*(2**power for power in range(24)), *(10**power for power in range(8))]
# From whole numbers to an index. One wrong bit picks another embedding.
INDICES = {
    "log2": lambda n: n.log2().long(),
    "log10": lambda n: n.log10().floor().long(),
    "log / log": lambda n: (n.log() / math.log(10)).long() + (n.log() / math.log(2)).ceil().long(),
    "log1p": lambda n: ((n - 1).log1p() / math.log(2)).long(),
    "xlogy": lambda n: torch.xlogy(1 / math.log(2), n).trunc().long(),
    "sqrt": lambda n: n.sqrt().long(),
    "roots": lambda n: n.pow(1 / 3).long() + n.rsqrt().reciprocal().long(),
    "exp of log": lambda n: (n.log().exp() >= n).long() + n.log2().exp2().eq(n).long(),
    "division": lambda n: n.div(10, rounding_mode="floor").long() + (n * 0.1).long() + n.fmod(7).long(),
    "logaddexp": lambda n: (torch.logaddexp2(n.log2(), n.log2())).long(),
    "sums": lambda n: (
        (n.repeat(1, 5) % 99 / 10).sum(1, keepdim=True).floor().long() + (n % 7 * 0.3).mean(1, True).long()
    ),
    "frexp": lambda n: torch.frexp(n).exponent.long(),
    "bits": lambda n: (n.long() >> 3) ^ (n.long() & 5),
    "buckets": lambda n: torch.bucketize(n.log() / math.log(10), torch.arange(8.0)),
}
# From (n, WIDTH) to the same. None of them jumps, so rounding stays rounding.
FUNCTIONS = {
    **{name: getattr(F, name) for name in ("relu", "gelu", "silu", "mish", "elu", "selu", "softplus", "softsign")},
    **{name: getattr(F, name) for name in ("leaky_relu", "hardswish", "hardtanh", "logsigmoid", "tanhshrink")},
    **{name: getattr(torch, name) for name in ("tanh", "sigmoid", "sin", "cos", "erf", "atan", "asinh", "abs", "sinc")},
    "softmax": lambda x: x.softmax(1) + x.log_softmax(0) / 4,
    "logsumexp": lambda x: x - x.logsumexp(1, keepdim=True),
    "normalize": lambda x: F.normalize(x + 0.1) + F.layer_norm(x, [WIDTH], eps=0.1),
    "moments": lambda x: (x - x.mean(0)) / (x.var(0, correction=0) + 1).sqrt() + x.std(1, keepdim=True),
    "extremes": lambda x: x - x.amax(1, keepdim=True) + x.min(0).values,
    "sort": lambda x: x.sort(1).values + x.topk(2).values.mean(1, keepdim=True),
    "median": lambda x: x - x.median(1, keepdim=True).values,
    "scans": lambda x: x.cumsum(1) / 4 + x.sigmoid().cumprod(1) + x.logcumsumexp(1),
    "shuffle": lambda x: x.flip(1) + x.roll(3, 1) * x[:, [1, 0, 3, 2, 5, 4, 7, 7]],
    "pieces": lambda x: torch.cat(x.chunk(2, 1)[::-1], 1) + F.glu(x).repeat(1, 2),
    "pad": lambda x: F.pad(x[:, 1:-1], (1, 1), mode="reflect") + F.pad(x.diff(), (1, 0)),
    "outer": lambda x: torch.einsum("ni,nj->nij", x, x.tanh()).tril().mean(2),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.view(-1, 1, 4, 2)] * 3).flatten(1),
    "pool": lambda x: F.interpolate(F.avg_pool1d(x[:, None], 2), scale_factor=2)[:, 0] + F.max_pool1d(x, 3, 1, 1),
    "where": lambda x: torch.where(x > 0, x.square() / 4, x.clamp(max=0).expm1()),
    "lerp": lambda x: x.lerp(x.flip(1), x.sigmoid()).addcmul(x, x.cos(), value=0.3),
    "powers": lambda x: (x.abs() + 1).pow(x.tanh()) + torch.hypot(x, x.new_ones(())).log(),
    "in place": lambda x: x.clone().mul_(2).clamp_(-1, 1).index_fill_(1, torch.arange(2), 0.5),
    "double": lambda x: (x.double().exp() + 1).log().float(),
    "fft": lambda x: torch.fft.irfft(torch.fft.rfft(x) * 0.5),
    "solve": lambda x: torch.linalg.solve(torch.eye(WIDTH) * 9 + x.tanh()[:, None], x),
    "gamma": lambda x: (x.abs() + 1).lgamma() + (x.abs() + 1).digamma(),
    "distances": lambda x: x * torch.cdist(x.view(-1, 2, 4), x.flip(1).view(-1, 2, 4) + 1).mean((1, 2))[:, None] / 4,
    "noise": lambda x: F.dropout(x, 0.2) + torch.randn_like(x) / 9,
}
LAYERS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "layer norm": lambda: nn.LayerNorm(WIDTH, eps=0.01),
    "group norm": lambda: nn.GroupNorm(2, WIDTH, eps=0.01),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH, eps=0.01),
    "rms norm": lambda: nn.RMSNorm(WIDTH, eps=0.01),
    "prelu": lambda: nn.PReLU(WIDTH),
    "convolution": lambda: nn.Sequential(nn.Unflatten(1, (2, 4)), nn.Conv1d(2, 2, 3, padding=1), nn.Flatten()),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    "gru cell": lambda: nn.GRUCell(WIDTH, WIDTH),
}
LOSSES = {
    "huber": lambda batch: F.smooth_l1_loss(batch.values, batch.returns, beta=0.3),
    "kl": lambda batch: batch.kl + batch.ratio.log().square(),
    "cosine": lambda batch: F.cosine_similarity(batch.actor_latent, batch.critic_latent),
    "cross entropy": lambda batch: F.cross_entropy(batch.actor_latent, batch.actions, label_smoothing=0.1),
    "binary": lambda batch: F.binary_cross_entropy_with_logits(batch.values, (batch.returns > 0).float()),
    "weighted": lambda batch: (batch.advantage.softmax(0) * batch.log_prob).sum() * batch.progress.float(),
    "quantile": lambda batch: (batch.values - batch.returns.quantile(0.75)).abs(),
    "counts": lambda batch: batch.entropy * batch.observations[:, 0].log2().floor() / 9,
    "covariance": lambda batch: (batch.critic_latent.T @ batch.critic_latent / 16).fill_diagonal_(0).norm(),
    "in plain torch": lambda batch: batch.values.square() / (1 + batch.values.abs().max().item()),
}


class Counts(gym.Env):
    """It shows two whole numbers, at or just beside a power of 2 or 10, and two others whose size keeps growing."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (4,)), spaces.Discrete(3)
    steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        whole = self.np_random.choice(POWERS, 2) + self.np_random.choice([0, 0, 0, 1], 2)
        return np.float32([*whole, *self.np_random.normal(size=2) * self.steps / 16]), {}

    def step(self, action):
        self.steps += 1
        return self.reset()[0], math.sin(action + self.steps), self.steps % 11 == 0, self.steps % 7 == 0, {}


class Network(BaseFeaturesExtractor):
    def __init__(self, space, indices, steps):
        super().__init__(space, WIDTH)
        self.indices = [INDICES[name] for name in indices]
        self.table, self.first = nn.Embedding(31, WIDTH), nn.Linear(2, WIDTH)
        self.steps = [LAYERS[name]() if name in LAYERS else FUNCTIONS[name] for name in steps]
        self.layers = nn.ModuleList([step for step in self.steps if isinstance(step, nn.Module)])

    def forward(self, observations):
        x = self.first(observations[:, 2:])
        for index in self.indices:
            x = x + self.table(index(observations[:, :2]) % 31).mean(1)
        for step in self.steps:
            x = (x + step(x)) / 2
        return x


def shuffled(names, seed, count):
    """Consecutive seeds go through all the names before they repeat one."""
    rounds = (random.Random(number).sample(list(names), len(names)) for number in range(seed * count // len(names) + 2))
    return [name for each in rounds for name in each][seed * count :][:count]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(13))
def test_a_random_model_trains_as_on_eager(seed, caplog):
    chosen = {"indices": shuffled(INDICES, seed, 2), "steps": shuffled(FUNCTIONS | LAYERS, seed, 5)}
    [loss] = shuffled(LOSSES, seed, 1)
    term = LOSSES[loss]

    class Extra(ppo_lab.Variant):
        def extra_loss(self, batch):
            return term(batch)

    own = {"features_extractor_class": Network, "features_extractor_kwargs": chosen, "net_arch": [WIDTH]}
    settings = SMALL | {"seed": seed, "policy_kwargs": own, "variant": Extra, "device": "cpu"}
    start = weights(ppo_lab.PPO("MlpPolicy", vec(Counts), engine="eager", **settings))
    ours, eager = (
        ppo_lab.PPO("MlpPolicy", vec(Counts), engine=name, **settings).learn(96) for name in ("auto", "eager")
    )
    assert (weights(ours) - weights(eager)).norm() < 1e-3 * (weights(eager) - start).norm(), (chosen, loss)
    assert "eager" not in ours.engines.values(), (chosen, loss, caplog.text)
