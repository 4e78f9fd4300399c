"""Runs an LSTM with shapes that never change, whatever the lengths of a minibatch's sequences."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from ppo_lab.compiler.recurrence import LstmRecurrence
from ppo_lab.policy.sequences import LstmRunner, Sequences

Weights = list[Tensor | None]
"""One layer's weights for its inputs and for its state, and then their two biases, which may be None."""


class CapturableLstm(LstmRunner):
    """Steps the cell through a grid of (time, rows), and puts in the stored state wherever a sequence starts."""

    def step(self, lstm: nn.LSTM, inputs: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        states = []
        for layer, weights in enumerate(_layers(lstm)):
            states.append(_cell(_dropped_out(lstm, layer, inputs), h[:, layer], c[:, layer], weights))
            inputs = states[-1][0]
        next_h, next_c = (torch.stack(each, dim=1) for each in zip(*states, strict=True))
        return inputs, next_h, next_c

    def unroll(self, lstm: nn.LSTM, inputs: Tensor, h: Tensor, c: Tensor, sequences: Sequences) -> Tensor:
        for layer, weights in enumerate(_layers(lstm)):
            inputs = self.unroll_layer(_dropped_out(lstm, layer, inputs), h[:, layer], c[:, layer], weights, sequences)
        return inputs

    def unroll_layer(self, inputs: Tensor, h: Tensor, c: Tensor, weights: Weights, sequences: Sequences) -> Tensor:
        cells, shape = _cells(sequences)
        # A cell without a sample repeats the first one. Nothing reads its output, or the state that it leaves.
        samples = cells.new_zeros(shape[0] * shape[1]).scatter(0, cells, torch.arange(len(cells), device=cells.device))
        grids = [
            each.index_select(0, samples).unflatten(0, shape) for each in (inputs, h, c, sequences.starts[:, None])
        ]
        outputs, (h, c) = [], (grids[1][0], grids[2][0])
        for given, stored_h, stored_c, starts in zip(*map(Tensor.unbind, grids), strict=True):
            h, c = _cell(given, stored_h.where(starts, h), stored_c.where(starts, c), weights)
            outputs.append(h)
        return torch.cat(outputs).index_select(0, cells)


class CompiledLstm(CapturableLstm):
    """Unrolls a layer with the compiler's own kernels. The products over all samples stay in the graph."""

    def unroll_layer(self, inputs: Tensor, h: Tensor, c: Tensor, weights: Weights, sequences: Sequences) -> Tensor:
        of_inputs, of_state, bias, state_bias = weights
        assert of_inputs is not None
        if of_inputs.dtype != torch.float32:
            return super().unroll_layer(inputs, h, c, weights, sequences)
        projected = functional.linear(
            inputs, of_inputs, None if bias is None or state_bias is None else bias + state_bias
        )
        return LstmRecurrence.apply(sequences.starts, projected, of_state, h, c)


def _cells(sequences: Sequences) -> tuple[Tensor, tuple[int, int]]:
    """Each sample's place in the flattened grid, and the grid's shape.

    A short minibatch is a single row. A longer one has a row for each environment that it can reach.
    """
    indices, (steps, n_envs, is_full) = sequences.indices, sequences.rollout
    if (n := len(indices)) <= steps:
        return torch.arange(n, device=indices.device), (n, 1)
    rows = min(n_envs, (n - 2) // steps + 2) if is_full else n_envs
    return indices // n_envs * rows + (indices - indices[:1]) % n_envs, (steps, rows)


def _layers(lstm: nn.LSTM) -> Iterator[Weights]:
    for layer in range(lstm.num_layers):
        yield [getattr(lstm, f"{name}_l{layer}", None) for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]


def _cell(inputs: Tensor, h: Tensor, c: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
    return torch.lstm_cell(inputs, (h, c), *weights)  # type: ignore[arg-type]


def _dropped_out(lstm: nn.LSTM, layer: int, inputs: Tensor) -> Tensor:
    return functional.dropout(inputs, lstm.dropout) if layer and lstm.dropout and lstm.training else inputs
