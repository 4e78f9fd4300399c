"""One optimizer and one pass, with the actor's and the critic's gradients clipped apart."""

from dataclasses import replace

import ppo_lab


class ClipApart(ppo_lab.Variant):
    def phases(self, phases: list[ppo_lab.Phase], update: ppo_lab.Update) -> list[ppo_lab.Phase]:
        return [replace(phase, clip_apart=update.critic_parameters) for phase in phases]
