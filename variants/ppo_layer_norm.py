"""PPO with LayerNorm before each hidden layer's activation, against the loss of plasticity."""

from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

import ppo_lab


class LayerNorm(ppo_lab.Variant):
    def setup(self, policy: ActorCriticPolicy) -> None:
        stacks = [policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net]
        stacks += [stack for each in policy.modules() if type(each) is NatureCNN for stack in (each.cnn, each.linear)]
        if not any(isinstance(layer, nn.Linear) for stack in stacks for layer in stack):
            raise ValueError("ppo_layer_norm needs hidden layers, and net_arch has none.")
        for stack in stacks:
            for index, layer in reversed(list(enumerate(stack))):
                if isinstance(layer, nn.Linear):
                    stack.insert(index + 1, nn.LayerNorm(layer.out_features))
                elif isinstance(layer, nn.Conv2d):  # a single group normalises over all channels and positions
                    stack.insert(index + 1, nn.GroupNorm(1, layer.out_channels))


if __name__ == "__main__":
    ppo_lab.main(LayerNorm)
