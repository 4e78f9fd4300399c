"""Capturing a function of tensors with `cpu_graph`'s backend, and drawing tensors for it."""

import math

import numpy as np
import torch
from hypothesis import strategies as st

from ppo_lab.capture.backend import Capturable
from ppo_lab.capture.cpu import CompiledCpu
from ppo_lab.compiler.dispatch import tensors_in
from ppo_lab.compiler.steps import TorchCall

FLOATS = [torch.float32, torch.float64]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.uint8, torch.bool]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, math.inf, -math.inf, math.nan, 1e-30, 88.5, -103.0, 200.0]
# Around the widths of a vector and of a tile.
SIZES = st.sampled_from([0, 1, 1, 2, 3, 4, 7, 8, 9, 16, 17, 33, 70])


def values(shape, dtype, seed, special=True):
    rng = np.random.default_rng(seed)
    if not dtype.is_floating_point:
        return torch.as_tensor(rng.integers(0, 2, shape) if dtype == torch.bool else rng.integers(-9, 10, shape)).to(
            dtype
        )
    drawn = np.asarray(rng.normal(0, 3, shape))
    return torch.as_tensor(np.where(rng.random(shape) < 0.2 * special, rng.choice(SPECIAL, shape), drawn)).to(dtype)


def shapes(least=0, most=4):
    return st.lists(SIZES, min_size=least, max_size=most).filter(lambda shape: math.prod(shape) < 20_000)


@st.composite
def tensors(draw, shape, dtype, broadcasts=False, special=True):
    """A tensor with any order of axes, gaps and offset in its storage. It may only broadcast to the shape."""
    if broadcasts:
        shape = [draw(st.sampled_from([size, size, 1])) for size in shape[draw(st.integers(0, len(shape))) // 2 :]]
    order = draw(st.permutations(range(len(shape)))) if draw(st.booleans()) else range(len(shape))
    steps = [draw(st.sampled_from([1, 1, 1, 2])) for _ in shape]
    offset = draw(st.integers(0, 1))
    padded = [shape[axis] * steps[axis] for axis in order]
    flat = values([offset + math.prod(padded)], dtype, draw(st.integers(0, 99)), special)
    return flat[offset:].view(padded).permute(np.argsort(order).tolist())[tuple(slice(None, None, n) for n in steps)]


def twin(tensor):
    """A copy with the same strides and the same surroundings."""
    return torch.empty(0, dtype=tensor.dtype).set_(
        tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def whole(tensor):
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())


def captured(fn, *inputs, samples=(), generators=()):
    """The program and its outputs. It is captured on zeros, so that it cannot remember the answer."""
    saved = [whole(each).clone() for each in inputs]
    for each in inputs:
        whole(each).zero_()
    replay, outputs, *_ = CompiledCpu(torch.device("cpu")).capture(
        Capturable(lambda: tensors_in(fn(*inputs)), samples=samples, generators=generators), "test"
    )
    for each, contents in zip(inputs, saved, strict=True):
        whole(each).copy_(contents)
    return replay.__self__, outputs


def torch_calls(program):
    return [part.op.overloadpacket.__name__ for part in program.parts if isinstance(part, TorchCall)]


def assert_as_torch(fn, *inputs, samples=(), atol=1e-6, rtol=3e-6):
    """The replay returns what torch does, and leaves the inputs' storages as torch does. Returns the program."""
    twins = list(map(twin, inputs))
    expected = [*tensors_in(fn(*twins)), *map(whole, twins)]
    program, outputs = captured(fn, *inputs, samples=samples)
    program.replay()
    for got, want in zip([*outputs, *map(whole, inputs)], expected, strict=True):
        torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)
    return program
