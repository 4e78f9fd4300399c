"""Minibatches in the forms that SB3's and sb3-contrib's buffers give them, for users' code. Our update needs none."""

from collections.abc import Iterator
from typing import Any

import torch
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBufferSamples, MaskableRolloutBufferSamples
from sb3_contrib.common.recurrent.type_aliases import RecurrentDictRolloutBufferSamples, RecurrentRolloutBufferSamples
from stable_baselines3.common.type_aliases import DictRolloutBufferSamples, RolloutBufferSamples

from ppo_lab.errors import UsageError
from ppo_lab.fields import FlatRollout
from ppo_lab.policy.sequences import to_rnn_states
from ppo_lab.utils.trees import take, tree_map

# The fields with which each of SB3's minibatches starts, in their order.
SB3_MINIBATCH = ("observations", "actions", "values", "log_probs", "advantages", "returns")


def sb3_minibatches(samples: FlatRollout, batch_size: int | None, device: torch.device) -> Iterator[Any]:
    if "action_masks" in samples.fields and samples.shape is not None:
        raise UsageError("sb3-contrib has no minibatch for an LSTM with masks. Change the update with a variant.")
    order, is_dict = (
        torch.as_tensor(samples.shuffled(len(samples.indices))),
        type(samples.fields["observations"]) is dict,
    )
    for indices in order.split(batch_size or len(order)):
        fields = {name: tree_map(lambda x: x.to(device), take(each, indices)) for name, each in samples.fields.items()}
        common = [fields[name] for name in SB3_MINIBATCH]
        kind: Any
        if (sequences := samples.sequences(indices, device)) is not None:
            kind = RecurrentDictRolloutBufferSamples if is_dict else RecurrentRolloutBufferSamples
            last = fields["episode_starts"], torch.ones_like(fields["returns"])
            *common, starts, is_real = (tree_map(sequences.padded, field) for field in (*common, *last))
            states = to_rnn_states(fields["lstm_states"][sequences.firsts])
            yield kind(*common, states, starts, is_real)
        elif "action_masks" in fields:
            kind = MaskableDictRolloutBufferSamples if is_dict else MaskableRolloutBufferSamples
            yield kind(*common, fields["action_masks"])
        else:
            yield (DictRolloutBufferSamples if is_dict else RolloutBufferSamples)(*common)
