"""The three ways to run an LSTM over a minibatch, against stepping through its samples one by one."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from ppo_lab.engines.captured.lstm_runners import CapturableLstm, CompiledLstm
from ppo_lab.policy.sequences import LstmRunner, RolloutShape, Sequences


@st.composite
def minibatches(draw):
    """Consecutive samples of an epoch, which starts anywhere. In a ragged rollout it may come round again."""
    steps, n_envs, is_full = draw(st.integers(1, 9)), draw(st.integers(1, 6)), draw(st.booleans())
    lengths = [steps if is_full else draw(st.integers(1, steps)) for _ in range(n_envs)]
    order = [step * n_envs + env for env in range(n_envs) for step in range(lengths[env])]
    first, n = draw(st.integers(0, len(order) - 1)), draw(st.integers(1, len(order) + 3 * (not is_full)))
    return torch.tensor([order[(first + i) % len(order)] for i in range(n)]), RolloutShape(steps, n_envs, is_full)


# It has enough sequences for the kernels to call BLAS.
WIDE = torch.arange(120).view(3, 40).T.flatten(), RolloutShape(3, 40, is_full=True)


@pytest.mark.parametrize("runner", [LstmRunner(), CapturableLstm(), CompiledLstm()], ids=lambda x: type(x).__name__)
@example(WIDE, 5, 1, True, 0.3)
@given(minibatches(), st.sampled_from([1, 5, 33]), st.integers(1, 2), st.booleans(), st.sampled_from([0, 0.3]))
def test_outputs_and_gradients_are_those_of_single_steps(runner, minibatch, hidden, layers, bias, start_share):
    torch.manual_seed(0)
    (indices, shape), lstm = minibatch, nn.LSTM(3, hidden, layers, bias)
    size = shape.steps * shape.n_envs
    every = 3 * torch.randn(size, 3).requires_grad_()
    inputs, (h, c) = every[indices], torch.randn(2, size, layers, hidden)[:, indices]
    episode_starts = (torch.rand(size) < start_share)[indices]
    expected = []
    for i, index in enumerate(indices):
        if index == indices[0] or episode_starts[i] or index != indices[i - 1] + shape.n_envs:
            state = h[i], c[i]
        output, state = lstm(inputs[i : i + 1], state)
        expected.append(output)
    found, expected = runner.unroll(lstm, inputs, h, c, Sequences(indices, episode_starts, shape)), torch.cat(expected)
    torch.testing.assert_close(found, expected)
    wanted, weights = [every, *lstm.parameters()], torch.randn_like(found)
    gradients = (torch.autograd.grad(each, wanted, weights, retain_graph=True) for each in (found, expected))
    torch.testing.assert_close(*gradients, atol=3e-5, rtol=1e-4)
