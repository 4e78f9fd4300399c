"""A captured graph follows the Python values that a user's code reads, and traces that code only after a change."""

import argparse
import builtins
import os
import random
import threading
import time
import types
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from enum import Enum
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Categorical, kl, kl_divergence, register_kl

import ppo_lab
from ppo_lab.capture.guard import Guard
from ppo_lab.capture.search import Scope
from ppo_lab.capture.tracer import OpTracer
from ppo_lab.envs import TensorVecEnv
from tests import variants
from tests.envs.tensor.toys import Walk
from tests.helpers import ENGINES, GRAPHS, SMALL, Hooks, build, device_of, gap
from tests.layers import Layer, extractor, numpy_random, python_random

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
WEIGHT = 1.0


@pytest.fixture
def traces(monkeypatch):
    made, run = [], OpTracer.run
    monkeypatch.setattr(OpTracer, "run", lambda self, fn: made.append(fn) or run(self, fn))
    return made


# Each of these returns a function that reads a number, and one that sets it.


def a_global():
    return lambda: WEIGHT, partial(globals().__setitem__, "WEIGHT")


def an_import_in_the_function():
    def read():
        from tests.engines.captured import test_users_values

        return test_users_values.WEIGHT

    return read, a_global()[1]


def a_closure_cell():
    weight = 1.0

    def write(value):
        nonlocal weight
        weight = value

    return lambda: weight, write


def a_default_of_a_decorated_function():
    def inner(weight=1.0):
        return weight

    return torch.no_grad()(inner), lambda value: setattr(inner, "__defaults__", (value,))


def a_module():
    module = types.ModuleType("settings")
    module.__file__, module.weight = "settings.py", 1.0
    return lambda: module.weight, partial(setattr, module, "weight")


def nested_containers():
    inner = [0.0, 1.0]
    outer = {"a": (argparse.Namespace(numbers=inner),)}
    return lambda: sum(outer["a"][0].numbers), partial(inner.__setitem__, 1)


def a_new_key():
    table = {}
    return partial(table.get, "weight", 1.0), partial(table.__setitem__, "weight")


def an_array():
    array = np.ones(3)
    return lambda: float(np.mean(array)), array.fill


def a_class_attribute_behind_a_property():
    class Base:
        weight = 1.0

    class Settings(Base):
        @property
        def doubled(self):
            return 2 * self.weight

    settings = Settings()
    return lambda: settings.doubled, partial(setattr, Base, "weight")


def an_attribute_that_hides_the_classes():
    settings = type("Settings", (), {"weight": 1.0, "__call__": lambda self: self.weight})()
    return settings, partial(setattr, settings, "weight")


def a_computed_name():
    settings, parts = types.SimpleNamespace(weight=1.0), ("wei", "ght")
    return lambda: getattr(settings, "".join(parts)), partial(setattr, settings, "weight")


def a_constructor():
    class Settings:
        def __init__(self):
            self.weight = WEIGHT

    return lambda: Settings().weight, a_global()[1]


def a_named_tuples_method():
    class Settings(NamedTuple):
        offset: float

        def weight(self):
            return self.offset + WEIGHT

    settings = Settings(0.0)
    return lambda: settings.weight(), a_global()[1]


def a_replaced_function():
    holder = types.SimpleNamespace(weight=lambda: 1.0)
    return lambda: holder.weight(), lambda value: setattr(holder, "weight", lambda: value)


def an_sb3_schedule():
    model = build(engine="eager")
    return lambda: model.clip_range(1.0), lambda value: setattr(model.clip_range.value_schedule, "val", value)


def the_environment():
    return lambda: float(os.environ.get("WEIGHT", 1)), lambda value: os.environ.update(WEIGHT=str(value))


def a_cache():
    read = lru_cache(lambda: WEIGHT)
    return lambda: read(), lambda value: (a_global()[1](value), read.cache_clear())


def a_librarys_reflection():
    settings = dataclass(type("Settings", (), {"__annotations__": {"weight": float}}))(1.0)
    return lambda: sum(asdict(settings).values()), partial(setattr, settings, "weight")


def a_slot():
    settings = type("Settings", (), {"__slots__": ("weight",)})()
    settings.weight = 1.0
    return lambda: settings.weight, partial(setattr, settings, "weight")


def a_clock():
    return lambda: WEIGHT * (time.time() > 0), a_global()[1]


def a_builtin():
    return lambda: BUILT_IN_WEIGHT, partial(setattr, builtins, "BUILT_IN_WEIGHT")  # noqa: F821


def a_dataclass_with_a_path_and_an_enum():
    class Mode(Enum):
        LOW, HIGH = 1.0, 3.0

    @dataclass
    class Settings:
        folder: Path
        mode: Mode

    settings = Settings(Path("runs"), Mode.LOW)

    def read():
        return 1.0 if settings.mode == Mode.LOW else settings.mode.value

    return read, lambda value: setattr(settings, "mode", Mode(value))


def a_file():
    path = Path(__file__)
    return lambda: len(path.read_text()), None


def a_record_of_an_array():
    record = np.ones(1, dtype=[("weight", float)])[0]
    return lambda: record["weight"], partial(record.__setitem__, "weight")


def a_count_of_subclasses():
    return lambda: len(Bookkeeping.__subclasses__()), None


COMPARED = [
    a_global, an_import_in_the_function, a_closure_cell, a_default_of_a_decorated_function, a_module,
    nested_containers, a_new_key, an_array, a_class_attribute_behind_a_property, an_attribute_that_hides_the_classes,
    a_computed_name, a_constructor, a_named_tuples_method, a_replaced_function, an_sb3_schedule, a_builtin,
    a_dataclass_with_a_path_and_an_enum,
]  # fmt: skip
TRACED = {
    the_environment: "the module os", a_cache: "lru_cache", a_librarys_reflection: "dataclasses.asdict",
    a_slot: "member_descriptor", a_clock: "the module time", a_file: "a file", a_record_of_an_array: "numpy.void",
    a_count_of_subclasses: "subclasses",
}  # fmt: skip


@pytest.fixture(autouse=True)
def _fresh_values(monkeypatch):
    monkeypatch.setitem(globals(), "WEIGHT", 1.0)
    monkeypatch.setenv("WEIGHT", "1")
    monkeypatch.setattr(builtins, "BUILT_IN_WEIGHT", 1.0, raising=False)


@pytest.mark.parametrize("source", COMPARED)
def test_a_change_is_seen_without_running_the_code(source):
    read, write = source()
    reads = Guard.of_code(Scope([read], ["__call__", "forward"]), CPU)
    assert reads.incomparable is None
    assert not reads.changed()
    write(3.0)
    assert reads.changed()


@pytest.mark.parametrize("source", TRACED)
def test_what_cannot_be_compared_is_named(source):
    assert TRACED[source] in Guard.of_code(Scope([source()[0]], ["__call__", "forward"]), CPU).incomparable


WRAPS = [
    lambda inner: lambda: inner(),
    lambda inner: partial(lambda fn: fn(), inner),
    lambda inner: lambda table={"key": [inner]}: table["key"][0](),
    lambda inner: type("Holder", (), {"inner": staticmethod(inner), "get": lambda self: self.inner()})().get,
    lambda inner: type("Layer", (nn.Module,), {"forward": lambda self: inner()})(),
]


@given(st.lists(st.sampled_from(WRAPS), max_size=6))
def test_a_change_is_seen_at_any_depth(wraps):
    read, write = a_closure_cell()
    for wrap in wraps:
        read = wrap(read)
    reads = Guard.of_code(Scope([read], ["__call__", "forward"]), CPU)
    assert (read(), reads.incomparable, reads.changed()) == (1.0, None, False)
    write(2.0)
    assert (read(), reads.changed()) == (2.0, True)


@pytest.mark.parametrize("engine", ENGINES[1:])
@pytest.mark.parametrize("source", [a_global, a_closure_cell, nested_containers, the_environment, a_cache])
def test_a_change_takes_effect_at_the_next_stage(source, engine):
    def train(name, values):
        read, write = source()

        class Weighted(ppo_lab.Variant):
            def extra_loss(self, batch):
                return read() * batch.entropy

        write(1.0)
        layer = partial(Layer, lambda self, x: x * read())
        model = build(engine=name, device=device_of(engine), variant=Weighted, policy_kwargs=extractor(layer))
        return model.learn(96, Hooks(end=lambda hooks: write(values.pop(0))))

    eager = train("eager", [1.0, -2.0, -2.0])
    assert gap(train(engine, [1.0, -2.0, -2.0]), eager) < 1e-4 < 1e-3 < gap(train("eager", [1.0] * 3), eager)


def test_a_layer_that_after_epoch_changes_takes_effect_in_the_next_epoch():
    class Leaking(ppo_lab.Variant):
        def setup(self, policy):
            self.policy = policy

        def extra_loss(self, batch):
            return batch.entropy

        def after_epoch(self, phase, stats):
            self.policy.mlp_extractor.value_net[1].negative_slope *= -2

    settings = {"variant": Leaking, "policy_kwargs": {"activation_fn": partial(nn.LeakyReLU, 0.5)}}
    assert gap(*(build(engine=name, **settings).learn(32) for name in ("rehearsal", "eager"))) < 1e-5


class Bookkeeping(ppo_lab.Variant):
    """Changes attributes that its loss does not read."""

    def setup(self, policy):
        self.history, self.started = [], time.time()

    def surrogate(self, batch):
        return super().surrogate(batch) * np.sqrt(WEIGHT)

    def after_epoch(self, phase, stats):
        self.history.append(stats)
        self.started = time.time()


@pytest.mark.parametrize("engine", ENGINES[1:])
@pytest.mark.parametrize("variant", ["ppo_kl_penalty", variants.Auxiliary, Bookkeeping])
def test_nothing_is_traced_while_nothing_changes(variant, engine, traces):
    env = TensorVecEnv(Walk(), 4, device=device_of(engine))
    settings = SMALL | {
        "variant": variant,
        "engine": engine,
        "batch_size": 24,
        "learning_rate": lambda left: left / 1e3,
    }
    models = [
        build(case="sde", policy_kwargs=extractor(nn.Dropout), **settings).learn(64, Hooks()),
        ppo_lab.PPO("MultiInputPolicy", env, **settings).learn(128, Hooks()),
    ]
    traces.clear()
    for model in models:
        model.learn(128, Hooks(end=lambda hooks: hooks.model.predict(hooks.model._last_obs)))
    assert traces == []


def test_a_change_that_makes_no_difference_is_traced_once(traces):
    class Floored(ppo_lab.Variant):
        def extra_loss(self, batch):
            return max(WEIGHT, 5.0) * batch.entropy

    model = build(engine="rehearsal", variant=Floored).learn(32)
    traces.clear()
    globals()["WEIGHT"] = 2.0
    model.learn(96)
    assert len(traces) == 1


def test_code_that_is_traced_before_each_stage_is_warned_of_once(caplog):
    read = a_clock()[0]
    build(engine="rehearsal", policy_kwargs=extractor(partial(Layer, lambda self, x: x * read()))).learn(96)
    assert sum("can read the module time" in message for message in caplog.messages) == 1


def test_a_kl_formula_that_is_registered_later_takes_effect():
    class Penalised(ppo_lab.Variant):
        def extra_loss(self, batch):
            return kl_divergence(Subclass(logits=batch.old_distribution.logits), batch.distribution)

    class Subclass(Categorical):
        pass

    def train(engine):
        register_kl(Subclass, Categorical)(lambda p, q: q.logits[:, 1])
        model = build(engine=engine, variant=Penalised).learn(32)
        register_kl(Subclass, Categorical)(lambda p, q: q.logits[:, 0])
        return model.learn(32)

    try:
        assert gap(train("rehearsal"), train("eager")) < 1e-5
    finally:
        del kl._KL_REGISTRY[Subclass, Categorical]


@torch.library.custom_op("tests::weighted", mutates_args=())
def weighted(x: torch.Tensor) -> torch.Tensor:
    return x * WEIGHT


@pytest.mark.parametrize("engine", GRAPHS)
def test_a_custom_operator_is_captured_and_follows_its_globals(engine, caplog):
    class Scaled(Walk):
        def transition(self, state, action, generator):
            state, reward, ended = super().transition(state, action, generator)
            return state, torch.ops.tests.weighted(reward), ended

    def train(name):
        values = [1.0, 1.0, -3.0]
        model = ppo_lab.PPO(
            "MultiInputPolicy", TensorVecEnv(Scaled(), 4, device=device_of(engine)), engine=name, **SMALL
        )
        return model.learn(192, Hooks(start=lambda hooks: globals().update(WEIGHT=values.pop(0))))

    ours = train(engine)
    assert set(ours.engines.values()) == {engine}
    assert "the operator tests::weighted has changed" in caplog.text
    assert gap(ours, train("eager")) < 1e-4


@torch.library.custom_op("tests::from_outside", mutates_args=())
def from_outside(x: torch.Tensor) -> torch.Tensor:
    return x * len(os.environ.get("WEIGHT", "1"))


def test_a_gpu_does_not_freeze_what_a_custom_operator_reads_from_outside(auto_rehearses, caplog):
    class Scaled(Walk):
        def transition(self, state, action, generator):
            state, reward, ended = super().transition(state, action, generator)
            return state, torch.ops.tests.from_outside(reward), ended

    model = ppo_lab.PPO("MultiInputPolicy", TensorVecEnv(Scaled(), 4, device="cpu"), **SMALL).learn(64)
    assert model.engines["act"] == "eager"
    assert "the operator tests::from_outside uses the module os" in caplog.text


def test_a_change_to_torchs_settings_has_the_graphs_captured_again(captures):
    model = build().learn(32)
    count = len(captures)
    torch.use_deterministic_algorithms(True)
    try:
        model.learn(32)
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(captures) == 2 * count


@pytest.mark.parametrize("engine", ["eager", *GRAPHS])
def test_new_action_bounds_of_a_tensor_environment_hold_from_the_next_rollout(engine):
    class Rewarded(Walk):
        action_space = spaces.Box(-1, 1, (2,), np.float32)
        max_episode_steps = None

        def transition(self, state, action, generator):
            return state, action[:, 0], action[:, 0] > 2

    env = TensorVecEnv(Rewarded(), 4, device=device_of(engine))
    model = ppo_lab.PPO("MultiInputPolicy", env, engine=engine, device=device_of(engine), **SMALL).learn(64)
    assert model.rollout_buffer.rewards.max() == 1
    env.action_space.high[:] = 0.25
    assert model.learn(64).rollout_buffer.rewards.max() == 0.25


@contextmanager
def another_thread_drawing():
    """Yields the numbers that it draws from NumPy's and Python's global generators."""
    drawn, stop = [], threading.Event()

    def draw():
        while not stop.wait(0.0002):
            drawn.extend([np.random.random(), random.random()])

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        yield drawn
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("engine", GRAPHS)
def test_another_threads_draws_are_neither_a_hazard_nor_undone(engine, recwarn):
    settings = {"engine": engine, "variant": "ppo_kl_penalty+ppo_split_optim", "seed": None}
    with another_thread_drawing() as drawn:
        model = build(policy_kwargs=extractor(shared=False), **settings).learn(32)
        env = TensorVecEnv(Walk(), 4, device=device_of(engine))
        ppo_lab.PPO("MultiInputPolicy", env, **SMALL | settings).learn(64)
    assert model._lab_parts.trainer.engines.reasons == {}
    assert not [warning for warning in recwarn if "random numbers" in str(warning.message)]
    assert len(set(drawn)) == len(drawn) > 10


@pytest.mark.parametrize("hazard", [numpy_random, python_random])
def test_the_users_own_draws_are_still_found_beside_another_thread(hazard):
    with another_thread_drawing(), pytest.raises(ValueError, match="random numbers from Python or NumPy"):
        build(engine="rehearsal", policy_kwargs=extractor(partial(Layer, hazard)))
