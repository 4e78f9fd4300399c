"""An LSTM's recurrence as two operators, so that a program has one step for it and not thousands."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ppo_lab.engines.graphs.lstm import CapturableLstm, Weights
from ppo_lab.engines.kernels import lstm
from ppo_lab.policy.sequences import Sequences


class CompiledLstm(CapturableLstm):
    """Unrolls a layer with the kernels in `kernels/lstm.py`. The products over all samples stay in the graph."""

    def unroll_layer(self, inputs: Tensor, h: Tensor, c: Tensor, weights: Weights, sequences: Sequences) -> Tensor:
        of_inputs, of_state, bias, state_bias = weights
        assert of_inputs is not None
        if of_inputs.dtype != torch.float32:
            return super().unroll_layer(inputs, h, c, weights, sequences)
        projected = functional.linear(
            inputs, of_inputs, None if bias is None or state_bias is None else bias + state_bias
        )
        return _Recurrence.apply(sequences.starts, projected, of_state, h, c)


class _Recurrence(torch.autograd.Function):
    """The stored states are constants, so they get no gradient."""

    @staticmethod
    def forward(context: Any, starts: Tensor, projected: Tensor, weight: Tensor, h: Tensor, c: Tensor) -> Tensor:
        outputs, saved = torch.ops.ppo_lab.lstm_forward(starts, projected, weight, h, c)
        context.save_for_backward(starts, weight, saved)
        return outputs

    @staticmethod
    def backward(context: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        starts, weight, saved = context.saved_tensors
        d_gates = torch.ops.ppo_lab.lstm_backward(starts, weight, saved, d_outputs)
        return None, d_gates, d_gates.T @ saved[:, lstm.H_BEFORE], None, None


def _forward(starts: Tensor, projected: Tensor, weight: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    outputs, saved = h.new_empty(h.shape), h.new_empty((len(h), lstm.SAVED, h.shape[1]))
    lstm.forward(*_arrays(starts, projected, weight, h, c, outputs, saved))
    return outputs, saved


def _backward(starts: Tensor, weight: Tensor, saved: Tensor, d_outputs: Tensor) -> Tensor:
    d_gates = saved.new_empty((len(saved), 4, saved.shape[2]))
    lstm.backward(*_arrays(starts, weight, saved, d_outputs, d_gates))
    return d_gates.flatten(1)


def _arrays(*tensors: Tensor) -> list[Any]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


_OPERATORS = torch.library.Library("ppo_lab", "FRAGMENT")
_OPERATORS.define(
    "lstm_forward(Tensor starts, Tensor projected, Tensor weight, Tensor h, Tensor c) -> (Tensor, Tensor)"
)
_OPERATORS.define("lstm_backward(Tensor starts, Tensor weight, Tensor saved, Tensor d_outputs) -> Tensor")
_OPERATORS.impl("lstm_forward", _forward, "CPU")
_OPERATORS.impl("lstm_backward", _backward, "CPU")
