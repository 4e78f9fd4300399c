"""How the update cuts a rollout into minibatches, and runs them."""

import numpy as np
import pytest
import torch

import ppo_lab
from tests import variants
from tests.helpers import ENGINES, GRAPHS, Hooks, build, gap
from tests.training.rollout.helpers import collect


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["ppo", "spo", "split", "KlPenalty"])
def test_micro_batches_give_the_whole_minibatchs_gradient(name, engine):
    whole, pieces = (
        build(case="box", engine=engine, micro_batch_size=size, **variants.ALL[name]).learn(96) for size in (None, 5)
    )
    assert gap(whole, pieces) < 2e-5
    assert pieces.logger.name_to_value["train/loss"] == pytest.approx(
        whole.logger.name_to_value["train/loss"], abs=1e-4
    )


def test_micro_batches_cap_what_the_networks_see():
    model, sizes = build(micro_batch_size=5), []
    model.policy.action_net.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    model.learn(32)
    assert max(sizes) == 5


@pytest.mark.parametrize("engine", ["eager", *GRAPHS])
@pytest.mark.parametrize("case", ["box", "image"])
def test_bf16_runs_the_networks_in_bf16_and_keeps_fp32_weights(case, engine):
    low, full = (build(case=case, engine=engine, precision=precision).learn(32) for precision in ("bf16", "fp32"))
    assert {parameter.dtype for parameter in low.policy.parameters()} == {torch.float32}
    assert 1e-5 < gap(low, full) < 1e-2


@pytest.mark.parametrize(
    ("settings", "sizes"), [({"max_mult": 2}, [5, 5, 5]), ({"max_mult": 2, "tail": "drop"}, [5, 3]), ({}, [5, 3])]
)
def test_the_last_minibatch_is_filled_only_where_the_count_varies(settings, sizes):
    seen = []

    class Spy(ppo_lab.Variant):
        def extra_loss(self, batch):
            seen.append(batch.returns.tolist())

    collect([3, 5], batch_size=5, variant=Spy, engine="eager", **settings)
    assert list(map(len, seen)) == sizes
    if len(sizes) == 3:
        assert seen[2][2:] == seen[0][:3]


@pytest.mark.parametrize("engine", ENGINES)
def test_rows_marked_invalid_are_never_trained_on(engine):
    def spoil(value):
        def edit(callback):
            buffer = callback.model.rollout_buffer
            buffer.valid[::3] = False
            buffer.returns[::3] = buffer.advantages[::3] = buffer.observations[::3] = value

        return build(engine=engine).learn(64, Hooks(end=edit))

    assert gap(spoil(np.nan), spoil(0)) == 0
