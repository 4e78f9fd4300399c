"""A stage goes down the table of engines until one takes it."""

import pytest

import ppo_lab
from ppo_lab.engines.eager import EagerEngine
from ppo_lab.engines.table import ENGINES, EngineSpec
from ppo_lab.errors import UnsupportedError
from tests.helpers import SMALL, build, gap, vec
from tests.toys import Masked


class Picky(EagerEngine):
    """Refuses the values when it is asked, and the update only once that has begun."""

    def check(self, stage, trial_inputs):
        if stage == "values":
            raise UnsupportedError("it has no critic")

    def update_step(self, inputs):
        raise UnsupportedError("it has changed its mind")


@pytest.fixture
def picky_comes_first(monkeypatch):
    monkeypatch.setattr(
        "ppo_lab.engines.table.ENGINES", table := {"picky": EngineSpec(f"{__name__}:Picky", "cpu")} | ENGINES
    )
    monkeypatch.setattr("ppo_lab.engines.selector.ENGINES", table)


def test_a_refused_stage_goes_to_the_next_engine_that_can_run_it(picky_comes_first):
    expected, model = build(engine="eager").learn(96), build()
    assert model.engines == {"act": "picky", "values": "cpu_graph", "update": "picky"}
    assert gap(model.learn(96), expected) < 1e-5
    assert model.engines == {"act": "picky", "values": "cpu_graph", "update": "cpu_graph"}


def test_a_named_engine_raises_with_its_reason():
    model = build(engine="cpu_graph")
    model.policy.action_net.register_forward_hook(lambda *_: None)
    with pytest.raises(ppo_lab.UsageError, match="cpu_graph cannot run the stage 'act': action_net has a hook"):
        model.learn(32)


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_auto_compiles_a_masked_policy(policy):
    model = ppo_lab.PPO(policy, vec(Masked), action_masks=True, device="cpu", **SMALL).learn(32)
    assert set(model.engines.values()) == {"cpu_graph"}
