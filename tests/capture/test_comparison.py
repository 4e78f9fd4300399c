"""What counts as a disagreement between a replay and plain torch."""

import pytest
import torch

from ppo_lab.capture.backend import Capturable, Recording
from ppo_lab.capture.graph import Graph
from ppo_lab.capture.rehearsal import Rehearsal
from ppo_lab.errors import Disagreement


class Distorting(Rehearsal):
    """Its replays run another function."""

    def __init__(self, other):
        super().__init__(torch.device("cpu"))
        self.other = other

    def capture(self, capturable, pool):
        outputs = [self.other()]
        return Recording(lambda: outputs[0].copy_(self.other()), outputs)


def agrees(plain, replayed):
    torch.manual_seed(0)
    try:
        Graph(Capturable(lambda: [plain()]), Distorting(replayed), "test")
    except Disagreement:
        return False
    return True


X, WHOLE = torch.linspace(0.1, 0.9, 50), torch.tensor([8192.0, 100.0])


@pytest.mark.parametrize(("error", "expected"), [(1e-6, True), (1e-3, False), (torch.nan, False)])
@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e30])
def test_an_error_counts_relative_to_the_result(scale, error, expected):
    assert agrees(lambda: X * scale, lambda: X * scale * (1 + error)) == expected


def test_rounding_that_a_jump_or_a_cancellation_magnifies_does_not_count():
    assert agrees(lambda: (X > 0.1).float(), lambda: (X * (1 + 2e-7) > 0.1).float())
    assert agrees(lambda: X * 1e4 - X * 9999.99, lambda: X * 1e4 * (1 + 2e-7) - X * 9999.99)


def test_a_tie_in_one_random_draw_does_not_count():
    first = torch.rand((), generator=torch.Generator().manual_seed(0)).item()
    assert agrees(lambda: torch.rand(1, device="cpu") > first, lambda: torch.rand(1) >= first)
    assert not agrees(lambda: torch.rand(99, device="cpu") > 0.5, lambda: torch.rand(99) > 0.6)


def test_whole_numbers_are_exact_inputs():
    assert not agrees(lambda: WHOLE.log2().long(), lambda: (WHOLE.log2() - 1e-6).long())
