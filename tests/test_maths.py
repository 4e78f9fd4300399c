import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as td

from ppo_lab import maths
from ppo_lab.policy import distributions
from ppo_lab.settings.rules import max_steps

T = torch.tensor


def test_the_surrogate_is_pessimistic():
    result = maths.clipped_surrogate(T([1.5, 0.5, 1.5, 0.5]), T([2.0, 2.0, -2.0, -2.0]), T(0.2))
    assert result.tolist() == pytest.approx([2.4, 1.0, -3.0, -1.6])


def test_a_clipped_value_stays_near_the_old_one():
    assert maths.value_error(T([3.0]), T([1.0]), T([4.0]), T(0.5)) == 6.25
    assert maths.value_error(T([3.0]), T([1.0]), T([4.0]), None) == 1


def test_advantages_on_paper():
    # deltas 1 + 0.5 * 2 - 1 = 1, then 2 - 2 = 0 at the episode's end, then 3 + 0.5 * 8 - 4 = 3
    columns = [np.array(part, np.float32)[:, None] for part in ([1, 2, 3], [1, 2, 4], [2, 4, 8], [0, 1, 0])]
    assert maths.gae_by_steps(*columns, 0.5, 0.5)[:, 0].tolist() == [1, 0, 3]
    columns[3][1] = 0  # running on: the middle delta is 2, and each row adds a quarter of the next
    assert maths.gae_by_steps(*columns, 0.5, 0.5)[:, 0].tolist() == [1.6875, 2.75, 3]


@given(st.integers(1, 70), st.integers(1, 5), st.floats(0, 1), st.floats(0, 1), st.integers(0, 99))
def test_the_scan_and_the_kernel_equal_the_loop(rows, n_envs, gamma, gae_lambda, seed):
    generator = np.random.default_rng(seed)
    arrays = [*generator.normal(size=(3, rows, n_envs)).astype(np.float32), generator.random((rows, n_envs)) < 0.1]
    expected = maths.gae_by_steps(*arrays, gamma, gae_lambda)
    np.testing.assert_allclose(maths.gae(*map(T, arrays), gamma, gae_lambda), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("n_steps", "max_mult", "rows"), [(100, 1.1, 110), (4, 1.25, 5), (3, 1.01, 4), (7, np.float32(1), 7)]
)
def test_rows_are_reckoned_in_decimal(n_steps, max_mult, rows):
    assert max_steps(n_steps, max_mult) == rows


def test_divergences_equal_torchs():
    a, b = torch.randn(2, 6, 5, generator=torch.Generator().manual_seed(0))
    sizes = [2, 3]
    apart = zip(a.split(sizes, 1), b.split(sizes, 1), strict=True)
    expected = sum(td.kl_divergence(td.Categorical(logits=p), td.Categorical(logits=q)) for p, q in apart)
    joint = [distributions.multi_categorical(logits.split(sizes, 1)) for logits in (a, b)]
    torch.testing.assert_close(td.kl_divergence(*joint), expected)
    expected = td.kl_divergence(td.Bernoulli(logits=a), td.Bernoulli(logits=b)).sum(1)
    torch.testing.assert_close(td.kl_divergence(distributions.bernoulli(a), distributions.bernoulli(b)), expected)
