"""Python's handle on a stack of dense layers and on an action distribution."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import pairwise

import numpy as np
import torch
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor, nn
from torch.distributions import Distribution

from ppo_lab.core import distributions
from ppo_lab.core.errors import Unsuited
from ppo_lab.engines.kernels import dense, heads
from ppo_lab.engines.kernels.crew import FORWARD, MAX_LANES, Crew
from ppo_lab.engines.kernels.layout import Layer
from ppo_lab.engines.kernels.memory import Mirror, aligned

# The rows of a lane, whose activations stay in a core's cache. A block is as many lanes as can run at once.
LANE_ROWS = 256
BLOCK_ROWS = LANE_ROWS * MAX_LANES
_ACTIVATIONS: dict[type | None, int] = {None: dense.LINEAR, nn.Tanh: dense.TANH, nn.ReLU: dense.RELU}


class Stack:
    """One network, with room for its activations. Each pass overwrites those of the last."""

    def __init__(
        self,
        layers: list[Layer],
        grads: Mapping[Tensor, Tensor] | None = None,
        weights: Mapping[Tensor, Tensor] | None = None,
        lane_bytes: int = 0,
    ) -> None:
        """`grads` says where each trained parameter's gradient goes, with `lane_bytes` from one lane's to the next.

        `weights` says what stands in for a parameter.
        """
        grads, weights = grads or {}, weights or {}
        pairs = [(linear.weight, linear.bias) for linear, _ in layers]
        self.parameters = [parameter for pair in pairs for parameter in pair]
        self.trained = any(parameter in grads for parameter in self.parameters)
        self.weights = Mirror([weights.get(parameter, parameter) for parameter in self.parameters])
        addresses = dict(zip(self.parameters, self.weights.addresses, strict=True))
        self._table = np.array(
            [
                [
                    *pair[0].shape[::-1],
                    _ACTIVATIONS[layer.activation],
                    *(addresses[parameter] for parameter in pair),
                    *(grads[parameter].data_ptr() if parameter in grads else 0 for parameter in pair),
                ]
                for layer, pair in zip(layers, pairs, strict=True)
            ],
            dtype=np.int64,
        )
        self.depth = int(self._table[0, dense.INPUTS])
        self.size = sum(weight.numel() for weight, _ in pairs)
        *hidden, self._width = self._table[:, dense.OUTPUTS].tolist()
        self._per_row = (sum(hidden), self._width, 2 * max(hidden, default=0) * self.trained)
        self._lane_bytes = lane_bytes
        self.description = np.zeros(0, np.int64)
        self.rows = 0

    def make_room(self, rows: int) -> None:
        self.rows = rows
        self._work, self._scratch = (aligned(rows * self._per_row[index]) for index in (0, 2))
        self.outputs, self.d_outputs = (np.empty((rows, self._width), np.float32) for _ in range(2))
        addresses = (array.ctypes.data for array in (self._work, self.outputs, self.d_outputs, self._scratch))
        sizes = (4 * count for count in self._per_row)
        self.description = np.array([self._table.ctypes.data, len(self._table), *addresses, *sizes, self._lane_bytes])


class Passes:
    """Runs one or two stacks on the same inputs, side by side."""

    def __init__(self, crew: Crew, *stacks: Stack) -> None:
        self._crew = crew
        self._stacks = stacks
        self._size = sum(stack.size for stack in stacks)
        self._rows = -1

    def run(self, kind: int, inputs: np.ndarray, lanes: int) -> None:
        """A backward pass needs the lanes of its forward pass."""
        (n, depth), rows = inputs.shape, 0
        for stack in self._stacks:
            if depth != stack.depth:
                raise ValueError(f"An observation has {depth} features, and its space has {stack.depth}.")
            if n > stack.rows:
                stack.make_room(n)
            if stack.weights.elsewhere:
                stack.weights.copy_in()
            rows += stack.rows
        if rows != self._rows:  # a stack has grown, here or in other passes, and has new addresses
            self._rows, self._descriptions = rows, np.array([stack.description for stack in self._stacks])
        self._crew.run(kind, self._descriptions, inputs, lanes, self._size)

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        """Returns the first stack's outputs."""
        self.run(FORWARD, inputs, lanes_for(len(inputs)))
        return self._stacks[0].outputs[: len(inputs)]


def lanes_for(rows: int) -> int:
    return max(1, min(MAX_LANES, rows // LANE_ROWS))


class Head:
    def __init__(self, policy: ActorCriticPolicy, width: int) -> None:
        dist = policy.action_dist
        self.log_std = torch.zeros(0)
        if isinstance(dist, sb3.CategoricalDistribution):
            self.kind, sizes = heads.CATEGORICAL, [dist.action_dim]
        elif isinstance(dist, sb3.MultiCategoricalDistribution):
            self.kind, sizes = heads.CATEGORICAL, [int(size) for size in dist.action_dims]
        elif isinstance(dist, sb3.BernoulliDistribution):
            self.kind, sizes = heads.BERNOULLI, [dist.action_dims]
        elif isinstance(dist, sb3.DiagGaussianDistribution):
            self.kind, sizes, self.log_std = heads.GAUSSIAN, [dist.action_dim], policy.log_std
        else:
            raise Unsuited("the CPU kernels have no gSDE")
        if sum(sizes) != width or (self.kind == heads.GAUSSIAN and self.log_std.shape != (width,)):
            raise Unsuited("the actor's outputs do not match the action space")
        self.width = width
        self.bounds = np.cumsum([0, *sizes])
        self.dimensions = len(sizes) if self.kind == heads.CATEGORICAL else width
        self.weights = Mirror([self.log_std] if self.kind == heads.GAUSSIAN else [])
        self._log_std_array = self.weights.arrays[0] if self.weights.arrays else aligned(0)
        self._sizes = sizes
        self._single = isinstance(dist, sb3.CategoricalDistribution)

    def log_std_array(self) -> np.ndarray:
        if self.weights.elsewhere:
            self.weights.copy_in()
        return self._log_std_array

    def noise(self, n: int) -> tuple[np.ndarray, list[Callable[[], Tensor]]]:
        """A buffer for n samples' noise, and the calls that fill it as torch's own sampling would draw it."""
        buffer = torch.empty(n * self.width, dtype=torch.float32, device="cpu")
        if self.kind == heads.CATEGORICAL:
            return buffer.numpy(), [buffer[n * low : n * high].exponential_ for low, high in pairwise(self.bounds)]
        return buffer.numpy(), [buffer.uniform_ if self.kind == heads.BERNOULLI else buffer.normal_]

    def distribution(self, outputs: Tensor, log_std: Tensor) -> Distribution:
        if self.kind == heads.GAUSSIAN:
            return distributions.gaussian(outputs, log_std.exp())
        if self.kind == heads.BERNOULLI:
            return distributions.bernoulli(outputs)
        if self._single:
            return distributions.categorical(outputs)
        return distributions.multi_categorical(outputs.split(self._sizes, dim=1))
