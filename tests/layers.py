"""Layers and extractors as users write them."""

import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn


class Layer(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn, self.table, self.calls = fn, torch.ones(8), 0
        self.generator, self.notes = np.random.default_rng(0), SimpleNamespace(recent=deque(), shift=0.0)

    def forward(self, x):
        return self.fn(self, x)


def numpy_random(self, x):
    return x * np.random.uniform(0.9, 1.1)


def python_random(self, x):
    return x * (1 if random.random() < 2 else 0)


def extractor(layer=nn.Identity, shared=True):
    return {
        "features_extractor_class": Extractor,
        "features_extractor_kwargs": {"layer": layer},
        "share_features_extractor": shared,
    }


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space, layer=nn.Identity):
        super().__init__(space, 8)
        self.net = nn.Sequential(nn.Linear(3, 8), layer(), nn.Tanh())

    def forward(self, observations):
        return self.net(observations)
