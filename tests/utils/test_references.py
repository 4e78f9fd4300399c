import gc
import sys
import types
import weakref
from functools import partial

import gymnasium as gym
import pytest

from ppo_lab.utils.references import reaches


class Target:
    def method(self):
        pass


TARGET = Target()
settings = types.ModuleType("settings")
settings.__file__, settings.model, settings.rate = __file__, TARGET, 0.5


class Holder:
    def __init__(self, held):
        self.held = held


class NamesIt:
    def step(self):
        return TARGET


class Inherits(NamesIt):
    pass


def closing_over(value):
    return lambda: value


@pytest.mark.parametrize(
    "held",
    [
        *(TARGET, [{"a": (TARGET,)}], TARGET.method, partial(print, TARGET), weakref.ref(TARGET), closing_over(TARGET)),
        *(NamesIt(), Inherits(), lambda: settings.model, lambda x=TARGET: x),
    ],
)
def test_each_route_to_an_object_is_followed(held):
    assert reaches(Holder(held), [TARGET])


@pytest.mark.parametrize("held", [Holder(1), sys, sys.modules, lambda: settings.rate, gym.make("CartPole-v1")])
def test_a_global_that_no_code_names_is_out_of_reach(held):
    assert not reaches(Holder(held), [TARGET])


def test_an_instance_is_left_without_a_dict():
    holder = Holder([])
    before = gc.get_referents(holder)
    reaches(holder, [TARGET])
    assert gc.get_referents(holder) == before
