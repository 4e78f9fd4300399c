"""Draws the random numbers of many replays at once."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

# With so many rows, torch treats even one number per row as it does a long tensor.
_TRIED_ROWS = 17


class Draw(NamedTuple):
    """A call of torch that fills a tensor with random numbers, such as `Tensor.normal_`."""

    method: Callable[..., Tensor]
    target: Tensor
    args: tuple[Any, ...]
    generator: torch.Generator

    def into(self, target: Tensor) -> Callable[[], Tensor]:
        keywords = {} if self.generator is torch.default_generator else {"generator": self.generator}
        return partial(self.method, target, *self.args, **keywords)


class Noise:
    """For each of some draws, what it would give if all of them ran in turn, `count` times."""

    def __init__(self, draws: Sequence[Draw], count: int) -> None:
        generators = [draw.generator._cdata for draw in draws]  # type: ignore[attr-defined]
        self.rows = [_strided(count, draw.target.numel(), draw.target.dtype, 1) for draw in draws]
        """A (count, size) tensor for each, which `draw` fills."""
        self._calls: list[Callable[[], Any]] = []
        by_rows = []
        for draw, generator, rows in zip(draws, generators, self.rows, strict=True):
            stride = _stride_for_bulk(draw.method, rows.shape[1], rows.dtype)
            if stride is None or generators.count(generator) > 1:
                by_rows.append([draw.into(row) for row in rows])
            elif stride == 1:
                self._calls.append(draw.into(rows))
            else:
                spread = _strided(count, rows.shape[1], rows.dtype, stride)
                self._calls += draw.into(spread), partial(rows.copy_, spread)
        self._calls += chain.from_iterable(zip(*by_rows, strict=True))

    def draw(self) -> None:
        for call in self._calls:
            call()


@cache
def _stride_for_bulk(method: Callable[..., Tensor], size: int, dtype: torch.dtype) -> int | None:
    """The stride with which one large draw gives the numbers of many small ones, or None.

    Torch has another algorithm for normal numbers in a contiguous tensor of 16 or more. We try it and see.
    """
    by_rows = torch.Generator().manual_seed(0)
    wanted = torch.stack([method(torch.empty(size, dtype=dtype), generator=by_rows) for _ in range(_TRIED_ROWS)])
    for stride in (1, 2):
        at_once = torch.Generator().manual_seed(0)
        got = method(_strided(_TRIED_ROWS, size, dtype, stride), generator=at_once)
        if got.equal(wanted) and at_once.get_state().equal(by_rows.get_state()):
            return stride
    return None


def _strided(rows: int, size: int, dtype: torch.dtype, stride: int) -> Tensor:
    return torch.empty_strided((rows, size), (size * stride, stride), dtype=dtype, device="cpu")
