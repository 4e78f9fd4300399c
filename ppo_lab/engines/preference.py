"""Which of the two compiled engines `auto` tries first on a CPU. It goes by sizes, never by timing, so runs repeat.

`python -m benchmarks.engines` measures what these rules rest on.
"""

from collections.abc import Sequence

from ppo_lab.interfaces import EngineContext, PhaseInputs

# Networks with fewer parameters spend much of their time outside the matrix products, where a graph saves most.
_NARROW, _WIDE = 100_000, 1_000_000
# Below this, the update of a plain MLP is so short that a capture would take some 100,000 steps to pay.
_MIN_BATCH_FOR_GRAPH = 256
# With fewer environments, BLAS spends more time on rearranging wide weights than on the products.
_FEW_ENVS = 32


def preferred_engine(stage: str, context: EngineContext, trial_inputs: Sequence[PhaseInputs]) -> str | None:
    """Returns "cpu_graph" where it beats `cpu_kernels`, which otherwise comes first."""
    size = sum(parameter.numel() for parameter in context.networks.policy.parameters())
    if stage == "update":
        is_large = any(inputs.phase.batch_size >= _MIN_BATCH_FOR_GRAPH for inputs in trial_inputs)
        wins = context.variant.may_bring_losses or (is_large and size < _NARROW)
    else:
        wins = stage == "act" and (context.has_tensor_envs or (size >= _WIDE and context.n_envs < _FEW_ENVS))
    return "cpu_graph" if wins else None
