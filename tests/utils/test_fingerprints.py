import copy

import cloudpickle
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ppo_lab.utils.fingerprints import Fingerprints

LEAVES = st.none() | st.integers() | st.text("ab") | st.lists(st.integers(0, 9), max_size=2000).map(np.array)
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text("xyz"), inner))


class Holder:
    def __init__(self, value):
        self.value = value


def routes(value):
    return [value, lambda: value, lambda x=value: x, Holder(value)]


@given(VALUES, st.integers())
def test_a_copy_has_the_same_fingerprint_and_another_value_has_another(value, extra):
    one, same, other = (routes(each) for each in ([value, extra], copy.deepcopy([value, extra]), [value, extra + 1]))
    for first, second, third in zip(one, same, other, strict=True):
        found = [
            Fingerprints().of(each) for each in (first, second, cloudpickle.loads(cloudpickle.dumps(first)), third)
        ]
        assert found[0] == found[1] == found[2] != found[3]


def test_one_entry_of_a_large_array_counts():
    one, other = np.zeros((2, 10_000))
    other[5000] = 1
    assert Fingerprints().of(routes(one)[1]) != Fingerprints().of(routes(other)[1])
