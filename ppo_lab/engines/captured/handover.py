"""What a paused program and a loss in plain torch hand each other: the networks' results, and their derivatives."""

import copy
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from gymnasium import Space
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.overrides import TorchFunctionMode

from ppo_lab.engines.batch_source import EagerBatchSource
from ppo_lab.errors import UnsupportedError, UsageError
from ppo_lab.policy.actor_critic import parameters_behind
from ppo_lab.utils.snapshots import same_numbers
from ppo_lab.utils.trees import leaves

_WITHOUT_TENSORS = (type(None), int, float, str, torch.Size, torch.dtype, torch.device, nn.Module, Space)
_PLACEHOLDER = torch.empty(0)


class Slot(NamedTuple):
    """One tensor of a result. The program fills `values` and `derivative` before it pauses."""

    values: Tensor
    derivative: Tensor | None
    reach: set[Tensor]
    """The parameters on which it depends."""


@dataclass(frozen=True)
class Handover:
    """The results for one micro-batch."""

    results: dict[str, tuple[Any, list[Slot]]]
    """By name: the result, as a pattern, and a slot for each of its tensors."""
    early: Collection[str]
    """Those that plain torch would not have computed yet."""
    indices: Tensor
    advantage: Tensor
    share: float

    @classmethod
    def of(
        cls,
        results: Mapping[str, Any],
        early: Collection[str],
        indices: Tensor,
        advantage: Tensor,
        share: float,
        start: Tensor,
    ) -> tuple[Self, list[tuple[Tensor, Tensor]]]:
        """Call this in the traced function. Also returns each tensor from which its backward pass must start.

        The derivatives hold the number `start` until the loss writes them.
        """
        slotted, starts = {}, []
        for name, result in results.items():
            slots = []
            for tensor in tensors_of(result):
                derivative = tensor.new_empty(tensor.shape).copy_(start) if tensor.requires_grad else None
                slots.append(Slot(tensor.detach().clone(), derivative, parameters_behind(tensor)))
                starts += [] if derivative is None else [(tensor, derivative)]
            slotted[name] = with_tensors(result, lambda _: _PLACEHOLDER), slots
        return cls(slotted, early, indices, advantage.clone(), share), starts

    def tensors(self) -> list[Tensor]:
        """Those that must be outputs of the program, so that they keep their memory."""
        slots = [slot for _, slots in self.results.values() for slot in slots]
        return [self.advantage, *(each for slot in slots for each in slot[:2] if isinstance(each, Tensor))]


class HandoverSource(EagerBatchSource):
    """The `BatchSource` of a loss in plain torch. What the program has not computed, it computes as `eager` does."""

    def __init__(
        self,
        arguments: tuple[Any, ...],
        handover: Handover,
        trained: Sequence[Tensor],
        repeat: Callable[[], EagerBatchSource] | None,
        on_miss: Callable[[str], None],
    ) -> None:
        """`arguments` are the base class's. `repeat` makes a source that runs the networks again, if they allow it.

        `on_miss` is told the name of whatever the loss asks for and the program has not handed over, such as "policy".
        """
        super().__init__(*arguments)
        self._handover, self._trained, self._repeat, self._on_miss = handover, trained, repeat, on_miss
        self._taken: dict[str, Any] = {}
        self._handed: list[tuple[Tensor, Tensor]] = []  # each tensor of a result that was read, and its original
        self.refusing_inner_gradients = ExitStack()
        """The context in which the loss runs."""
        self._reached: set[Tensor] | None = None  # a set during our own backward pass

    def actor(self) -> tuple[Tensor, Tensor]:
        return self._take("actor") or super().actor()

    def critic(self) -> Tensor:
        return super().critic() if (values := self._take("critic")) is None else values

    def latent(self, of: str) -> Tensor:
        return super().latent(of) if (latent := self._take(f"{of} latent")) is None else latent

    def distribution(self, old: bool) -> Distribution:
        return self._take("old distribution" if old else "distribution") or super().distribution(old)

    def policy(self) -> ActorCriticPolicy:
        self._on_miss("policy")
        return super().policy()

    def was_meddled_with(self, fields: Collection[str]) -> bool:
        """Whether the loss has edited or hooked a result, or one of these fields."""
        fresh = EagerBatchSource(self._networks, self.samples, self._indices, self._handover.advantage, False)
        pairs = list(self._handed)
        for name in self.gathered.keys() & fields:
            pairs += zip(leaves(self.gathered[name]), leaves(fresh.stored(name)), strict=True)
        return any(now._backward_hooks or now.retains_grad or not same_numbers(now, before) for now, before in pairs)

    def backward(self, loss: Tensor) -> set[Tensor]:
        """Write the derivatives for the program. Returns the parameters that will get a gradient from them."""
        self._reached = set()
        loss.backward(inputs=self._trained)
        return self._reached

    def pass_back(self, name: str, derivatives: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """From the derivatives of a result's tensors to those of the trained parameters."""
        if self._reached is not None:
            for slot, derivative in zip(self._handover.results[name][1], derivatives, strict=True):
                if derivative is not None and slot.derivative is not None:
                    slot.derivative.copy_(derivative)
                    self._reached |= slot.reach
            return [None] * len(self._trained)
        # The loss takes a gradient itself, as a gradient penalty does. That needs the networks in plain torch.
        if self._repeat is None:
            raise too_late("take a gradient through networks that draw random numbers or change their state")
        pairs = zip(tensors_of(result_of(self._repeat(), name)), derivatives, strict=True)
        outputs, given = zip(*[pair for pair in pairs if pair[1] is not None and pair[0].requires_grad], strict=True)
        differentiable = torch.is_grad_enabled()
        return torch.autograd.grad(outputs, self._trained, given, create_graph=differentiable, allow_unused=True)

    def _take(self, name: str) -> Any:
        if name not in self._taken:
            # An early result is of no use once the loss has had the observations, since it may have edited them.
            if name not in self._handover.results or (name in self._handover.early and "observations" in self.gathered):
                self._on_miss(name)
                return None
            pattern, slots = self._handover.results[name]
            with torch.enable_grad():
                made = _FromProgram.apply(self, name, slots, *self._trained)
            self._handed += zip(made, (slot.values for slot in slots), strict=True)
            if name not in ("actor", "critic"):  # those two depend on it, which autograd does not know
                self.refusing_inner_gradients.enter_context(_NoGradientsFor(made))
            tensors = iter(made)
            self._taken[name] = with_tensors(pattern, lambda _: next(tensors))
        return self._taken[name]


class _NoGradientsFor(TorchFunctionMode):
    """Raises if `torch.autograd.grad` is asked for the gradient with respect to one of these tensors."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._tensors = set(tensors)

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if fn is torch.autograd.grad and not self._tensors.isdisjoint(args[1]):
            raise too_late("take a gradient with respect to a tensor of its batch")
        return fn(*args, **kwargs or {})


class _FromProgram(torch.autograd.Function):
    """Copies of a result's tensors, which autograd takes to depend on the trained parameters."""

    @staticmethod
    def forward(ctx: Any, source: HandoverSource, name: str, slots: list[Slot], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.source, ctx.name_of_result = weakref.proxy(source), name  # a cycle would wait for the garbage collector
        ctx.set_materialize_grads(False)
        tensors = tuple([slot.values.clone() for slot in slots])
        ctx.mark_non_differentiable(
            *[each for each, slot in zip(tensors, slots, strict=True) if slot.derivative is None]
        )
        return tensors

    @staticmethod
    def backward(ctx: Any, *derivatives: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.source.pass_back(ctx.name_of_result, derivatives)


def too_late(what: str) -> UsageError:
    """The error for something that would have sent the update to plain torch, had the first minibatch done it."""
    return UsageError(f'A loss that cannot be captured has begun to {what} after its first call. Pass engine="eager".')


def result_of(source: EagerBatchSource, name: str) -> Any:
    if name.endswith("distribution"):
        return source.distribution(old=name != "distribution")
    return source.latent(name.split()[0]) if name.endswith("latent") else getattr(source, name)()


def tensors_of(result: Any) -> list[Tensor]:
    found: list[Tensor] = []
    with_tensors(result, found.append)
    return found


def with_tensors(value: Any, replace: Callable[[Tensor], Any]) -> Any:
    """A copy of a tensor, a distribution or a sequence of them, in which each tensor is replaced."""
    if isinstance(value, Tensor):
        return replace(value)
    if type(value) in (tuple, list):
        return type(value)([with_tensors(each, replace) for each in value])
    if isinstance(value, (Distribution, Transform)):
        copied = copy.copy(value)  # a transform's copy forgets its inverse
        vars(copied).update({name: with_tensors(each, replace) for name, each in vars(copied).items()})
        return copied
    if not isinstance(value, _WITHOUT_TENSORS):
        raise UnsupportedError(f"the action distribution holds a {type(value).__name__}, which cannot be copied")
    return value
