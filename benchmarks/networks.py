"""Networks as researchers write them. It imports SB3 and torch only, so that the peers can use it too."""

from itertools import pairwise
from typing import Any

import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn


class Normed(BaseFeaturesExtractor):
    def __init__(self, space: Any) -> None:
        super().__init__(space, 64)
        self.net = nn.Sequential(nn.Linear(space.shape[0], 64), nn.LayerNorm(64), nn.ReLU())

    def forward(self, observations: Tensor) -> Tensor:
        return self.net(observations)


class Scaled(ActorCriticPolicy):
    def forward(self, obs: Any, deterministic: bool = False) -> Any:
        return super().forward(obs * 0.5, deterministic)

    def evaluate_actions(self, obs: Any, actions: Tensor) -> Any:
        return super().evaluate_actions(obs * 0.5, actions)

    def predict_values(self, obs: Any) -> Tensor:
        return super().predict_values(obs * 0.5)


class Residual(BaseFeaturesExtractor):
    def __init__(self, space: Any) -> None:
        super().__init__(space, 64)
        self.first = nn.Linear(space.shape[0], 64)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.RMSNorm(64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)) for _ in range(2)
        )

    def forward(self, observations: Tensor) -> Tensor:
        x = self.first(observations)
        for block in self.blocks:
            x = x + block(x)
        return x


class Embedded(BaseFeaturesExtractor):
    """Each number of the observation picks one of 16 vectors."""

    def __init__(self, space: Any) -> None:
        super().__init__(space, 16 * space.shape[0])
        self.table = nn.Embedding(16, 16)

    def forward(self, observations: Tensor) -> Tensor:
        return self.table((observations * 8 + 8).clamp(0, 15).long()).flatten(1)


class Attention(BaseFeaturesExtractor):
    """Each number of the observation is a token."""

    def __init__(self, space: Any) -> None:
        super().__init__(space, 32)
        self.embed, self.positions = nn.Linear(1, 32), nn.Parameter(torch.randn(space.shape[0], 32))
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)

    def forward(self, observations: Tensor) -> Tensor:
        return self.layer(self.embed(observations[..., None]) + self.positions).mean(1)


class SmallCnn(BaseFeaturesExtractor):
    """MinAtar's network, for pictures of 10 by 10."""

    def __init__(self, space: Any) -> None:
        super().__init__(space, 128)
        convolution = nn.Conv2d(space.shape[0], 16, 3)
        self.net = nn.Sequential(convolution, nn.ReLU(), nn.Flatten(), nn.Linear(16 * 8 * 8, 128), nn.ReLU())

    def forward(self, observations: Tensor) -> Tensor:
        return self.net(observations)


class _ImpalaBlock(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__(*(x for _ in range(2) for x in (nn.ReLU(), nn.Conv2d(channels, channels, 3, padding=1))))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class ImpalaCnn(BaseFeaturesExtractor):
    """The ResNet of IMPALA (Espeholt et al., 2018), for pictures of 64 by 64, as on Procgen."""

    def __init__(self, space: Any) -> None:
        super().__init__(space, 256)
        layers: list[nn.Module] = []
        for inputs, channels in pairwise([space.shape[0], 16, 32, 32]):
            layers += [nn.Conv2d(inputs, channels, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)]
            layers += [_ImpalaBlock(channels), _ImpalaBlock(channels)]
        self.net = nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(32 * 8 * 8, 256), nn.ReLU())

    def forward(self, observations: Tensor) -> Tensor:
        return self.net(observations)


class Layered(BaseFeaturesExtractor):
    """A linear layer, and then any other."""

    def __init__(self, space: Any, layer: Any) -> None:
        super().__init__(space, 64)
        self.net = nn.Sequential(nn.Linear(space.shape[0], 64), layer(), nn.SiLU())

    def forward(self, observations: Tensor) -> Tensor:
        return self.net(observations)


def _extractor(kind: type, **keywords: Any) -> dict[str, Any]:
    return {"policy_kwargs": {"features_extractor_class": kind, "features_extractor_kwargs": keywords}}


# Keywords of `PPO` by name.
NETWORKS: dict[str, dict[str, Any]] = {
    "tanh": {},
    "ReLU": {"policy_kwargs": {"activation_fn": nn.ReLU}},
    "ELU": {"policy_kwargs": {"activation_fn": nn.ELU}},
    "robot": {"policy_kwargs": {"activation_fn": nn.ELU, "net_arch": [128, 128, 128]}},
    "Mish": {"policy_kwargs": {"activation_fn": nn.Mish}},
    "LayerNorm": _extractor(Normed),
    "BatchNorm": _extractor(Layered, layer=lambda: nn.BatchNorm1d(64)),
    "GroupNorm": _extractor(Layered, layer=lambda: nn.GroupNorm(4, 64)),
    "dropout": _extractor(Layered, layer=lambda: nn.Dropout(0.1)),
    "subclass": {"policy": Scaled},
    "residual": _extractor(Residual),
    "embedding": _extractor(Embedded),
    "attention": _extractor(Attention),
    "ELU, 512 wide": {"policy_kwargs": {"activation_fn": nn.ELU, "net_arch": [512, 512]}},
    "small CNN": _extractor(SmallCnn),
    "Nature CNN": {"policy": "CnnPolicy"},
    "IMPALA CNN": _extractor(ImpalaCnn),
}
# The side of the square pictures that these take. The others take vectors.
IMAGE_SIDES = {"small CNN": 10, "Nature CNN": 84, "IMPALA CNN": 64}
