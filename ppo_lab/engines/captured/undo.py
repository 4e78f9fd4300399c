"""Takes back some epochs of an update, if the check after them finds that their graphs were wrong."""

from collections.abc import Sequence

import torch

from ppo_lab.capture.guard import Guard
from ppo_lab.engines.interface import PhaseInputs
from ppo_lab.policy.actor_critic import ActorCritic
from ppo_lab.utils.snapshots import RngState, TensorCopy, TrainingCopy
from ppo_lab.variant.combined import CombinedVariant


class Undo:
    """The weights, the variants' tensors, the optimizers' state and the random generators, as they are now."""

    def __init__(
        self, inputs: PhaseInputs, networks: ActorCritic, variant: CombinedVariant, guards: Sequence[Guard]
    ) -> None:
        """`guards` hold what the user's Python code can change, if any runs between the replays."""
        self._optimizers, self._guards = inputs.optimizers, guards
        weights = dict.fromkeys(
            (*networks.tensors.values(), *variant.owned.tensors().values(), *inputs.phase.parameters)
        )
        self._training, self._random = TrainingCopy(), RngState(networks.device)
        self._training.save(weights, inputs.optimizers)
        others = dict.fromkeys(each for guard in guards for each in guard.tensors if each.layout == torch.strided)
        self._others = [TensorCopy([each]) for each in others if each not in weights]
        self._generators = [(each, each.get_state()) for guard in guards for each in guard.torch_generators]

    def __call__(self) -> None:
        for guard in self._guards:
            guard.restore()
        for copy in self._others:
            if copy.differs():  # some cannot be written, such as an expanded tensor
                copy.restore()
        for generator, state in self._generators:
            generator.set_state(state)
        self._training.restore(self._optimizers)
        self._random.restore()
