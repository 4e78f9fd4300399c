"""A `Series` does what single replays do."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppo_lab.compiler.series import Series, keep, load, stop_above, stop_unless_finite
from tests.compiler.helpers import captured

DRAWS = st.tuples(
    st.sampled_from(["normal_", "uniform_", "exponential_"]), st.sampled_from([1, 3, 16, 17, 48]), st.booleans()
)


@given(st.lists(DRAWS, min_size=1, max_size=3), st.integers(1, 20), st.booleans())
def test_noise_is_that_of_single_draws(draws, rows, ahead):
    own = torch.Generator()

    def noise():
        drawn = [getattr(torch.empty(size), name)(generator=own if is_own else None) for name, size, is_own in draws]
        return torch.cat(drawn)

    def seeded(work):
        own.manual_seed(1), torch.manual_seed(2)
        return np.stack(work()).tobytes(), torch.randn(3).tolist(), torch.randn(3, generator=own).tolist()

    def in_series():
        got = np.zeros((rows, len(output)), np.float32)
        series = Series([program, keep(got, output.numpy())], rows, ahead)
        assert [series.run(row, row + 1) for row in range(rows)] == [None] * rows
        return got

    program, [output] = captured(noise, generators=[own])
    assert program.repeatable
    assert seeded(in_series) == seeded(lambda: [noise() for _ in range(rows)])


@pytest.mark.parametrize(("last", "stopped_at", "total"), [(1, None, 5), (7, 2, 3), (np.inf, 2, 3), (np.nan, 2, 3)])
def test_a_stop_leaves_out_the_calls_after_it(last, stopped_at, total):
    number, summed = torch.zeros(1), torch.zeros(1)
    program, _ = captured(lambda x, to: to.add_(x), number, summed)
    given, seen = np.float32([[1], [2], [last], [1]]), number.numpy()
    series = Series([load(seen, given), stop_above(seen, 6), stop_unless_finite(seen), program], 4)
    assert (series.run(0, 4), summed.item()) == (stopped_at, total)


def test_a_bad_index_raises_at_its_row():
    index = torch.zeros(1, dtype=torch.int64)
    program, _ = captured(lambda table, at: table.index_select(0, at), torch.ones(3), index)
    series = Series([load(index.numpy(), np.array([[0], [2], [3], [0]])), program], 4)
    with pytest.raises(IndexError, match="dimension of size 3"):
        series.run(0, 4)
    assert series.completed == 2


def test_a_call_of_torch_in_the_middle_rules_a_series_out():
    program, _ = captured(lambda x: (x * 2).sort()[0] + 1, torch.ones(5))
    assert not program.repeatable
