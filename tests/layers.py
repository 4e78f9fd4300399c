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


def read_unseen(tensor):
    """Reads a tensor so that no tracer can know, as torch's C++ code does in places."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return tensor.item()


class Gated(nn.Module):
    """A graph freezes its gate, which starts at zero. It is on the host, so that a GPU's graph can be captured."""

    def __init__(self, only_in_training=False):
        super().__init__()
        self.gate, self.only_in_training = torch.zeros(1), only_in_training

    def forward(self, x):
        return x if self.only_in_training and not self.training else x * (1 + read_unseen(self.gate))
