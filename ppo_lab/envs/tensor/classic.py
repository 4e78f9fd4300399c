"""Gymnasium's classic control tasks, from their equations. A state has the columns of Gymnasium's `state`."""

import math
from typing import Any

import gymnasium
import torch
from torch import Tensor

from ppo_lab.envs.tensor.base import TensorEnv


class _Classic(TensorEnv):
    """The base of the built-in tasks. It takes its spaces and its time limit from Gymnasium's task of the same id."""

    id: str
    start: tuple[tuple[float, float], ...]
    """The range from which each column of a start state is drawn."""

    def __init__(self, max_episode_steps: int | None = None) -> None:
        twin = gymnasium.make(self.id)
        assert twin.spec is not None
        self.observation_space, self.action_space = twin.observation_space, twin.action_space
        self.max_episode_steps = twin.spec.max_episode_steps if max_episode_steps is None else max_episode_steps

    def initial_state(self, n: int, generator: torch.Generator) -> Tensor:
        unit = torch.rand(n, len(self.start), generator=generator, device=generator.device)
        if len(set(self.start)) == 1:
            low, high = self.start[0]
            return unit.mul_(high - low).add_(low)
        return _columns(*(low + (high - low) * u for u, (low, high) in zip(unit.unbind(1), self.start, strict=True)))

    def observe(self, state: Tensor) -> Tensor:
        return state


class CartPole(_Classic):
    """A pole of mass 0.1 and half-length 0.5 on a cart of mass 1, pushed with 10 N; Euler steps of 0.02 s."""

    id, start = "CartPole-v1", ((-0.05, 0.05),) * 4

    def __init__(self, sutton_barto_reward: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sutton_barto_reward = sutton_barto_reward

    def transition(self, state: Tensor, action: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        _, speed, angle, spin = state.t().contiguous()
        sin, cos = angle.sin(), angle.cos()
        push = (20.0 * action - 10.0 + 0.05 * spin * spin * sin) / 1.1
        turning = (9.8 * sin - cos * push) / (2 / 3 - 0.05 / 1.1 * cos * cos)
        state = state.add(_columns(speed, push - 0.05 / 1.1 * turning * cos, spin, turning), alpha=0.02)
        fallen = (state[:, 0].abs() > 2.4) | (state[:, 2].abs() > math.radians(12))
        return state, -fallen.float() if self.sutton_barto_reward else torch.ones_like(sin), fallen


class MountainCar(_Classic):
    """v += push - 0.0025 cos 3x, with an inelastic wall on the left."""

    id, start = "MountainCar-v0", ((-0.6, -0.4), (0.0, 0.0))

    def __init__(self, goal_velocity: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.goal_velocity = goal_velocity

    def transition(self, state: Tensor, action: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        state, arrived = self._drive(state, 0.001 * (action - 1), goal=0.5)
        return state, torch.full_like(state[:, 0], -1.0), arrived

    def _drive(self, state: Tensor, push: Tensor, goal: float) -> tuple[Tensor, Tensor]:
        place, speed = state.unbind(1)
        speed = (speed + push - 0.0025 * (3 * place).cos()).clamp(-0.07, 0.07)
        place = (place + speed).clamp(-1.2, 0.6)
        speed = torch.where(place <= -1.2, speed.clamp(min=0), speed)
        return _columns(place, speed), (place >= goal) & (speed >= self.goal_velocity)


class MountainCarContinuous(MountainCar):
    """The same car, with a throttle from -1 to 1 that costs reward."""

    id = "MountainCarContinuous-v0"

    def transition(self, state: Tensor, action: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        throttle = action[:, 0]
        state, arrived = self._drive(state, 0.0015 * throttle.clamp(-1, 1), goal=0.45)
        return state, 100.0 * arrived - 0.1 * throttle * throttle, arrived


class Pendulum(_Classic):
    """A rod of unit mass and length: spin' = 3 g sin(angle) / 2 + 3 torque, in semi-implicit steps of 0.05 s."""

    id, start = "Pendulum-v1", ((-math.pi, math.pi), (-1.0, 1.0))

    def __init__(self, g: float = 10.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.g = g

    def observe(self, state: Tensor) -> Tensor:
        angle, spin = state.unbind(1)
        return _columns(angle.cos(), angle.sin(), spin)

    def transition(self, state: Tensor, action: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        (angle, spin), torque = state.unbind(1), action[:, 0].clamp(-2, 2)
        cost = _wrapped(angle).square() + 0.1 * spin * spin + 0.001 * torque * torque
        spin = (spin + 0.05 * (1.5 * self.g * angle.sin() + 3 * torque)).clamp(-8, 8)
        return _columns(angle + 0.05 * spin, spin), -cost, torch.zeros_like(cost, dtype=torch.bool)


class Acrobot(_Classic):
    """Two links of unit mass, length and inertia, driven at the elbow; one Runge-Kutta step of 0.2 s."""

    id, start = "Acrobot-v1", ((-0.1, 0.1),) * 4

    def observe(self, state: Tensor) -> Tensor:
        shoulder, elbow, *spins = state.unbind(1)
        return _columns(shoulder.cos(), shoulder.sin(), elbow.cos(), elbow.sin(), *spins)

    def transition(self, state: Tensor, action: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        now, torque = state.t().contiguous(), action - 1.0
        first = self._rates(now, torque)
        second = self._rates(now.add(first, alpha=0.1), torque)
        third = self._rates(now.add(second, alpha=0.1), torque)
        fourth = self._rates(now.add(third, alpha=0.2), torque)
        shoulder, elbow, upper, lower = now.add(first + 2 * (second + third) + fourth, alpha=0.2 / 6)
        above = shoulder.cos() + (shoulder + elbow).cos() < -1
        spins = upper.clamp(-4 * math.pi, 4 * math.pi), lower.clamp(-9 * math.pi, 9 * math.pi)
        return _columns(_wrapped(shoulder), _wrapped(elbow), *spins), above.float() - 1, above

    @staticmethod
    def _rates(now: Tensor, torque: Tensor) -> Tensor:
        """Solves M q'' = f, where M = [[3.5 + c, 1.25 + c / 2], [1.25 + c / 2, 1.25]] and c = cos(elbow)."""
        shoulder, elbow, upper, lower = now
        cos, half_sin, pull = elbow.cos(), 0.5 * elbow.sin(), 4.9 * (shoulder + elbow).sin()
        inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
        on_upper = half_sin * lower * (lower + 2 * upper) - 14.7 * shoulder.sin() - pull
        on_lower = torque - half_sin * upper * upper - pull
        determinant = 1.25 * inertia - coupling * coupling
        solved = (1.25 * on_upper - coupling * on_lower, inertia * on_lower - coupling * on_upper)
        return torch.stack([upper, lower, solved[0] / determinant, solved[1] / determinant])


BUILT_IN: dict[str, type[TensorEnv]] = {
    kind.id: kind for kind in (CartPole, MountainCar, MountainCarContinuous, Acrobot, Pendulum)
}


def _columns(*columns: Tensor) -> Tensor:
    return torch.stack(columns, dim=1)


def _wrapped(angle: Tensor) -> Tensor:
    return (angle + math.pi).remainder(math.tau) - math.pi
