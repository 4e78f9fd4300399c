import pytest
import torch

from ppo_lab.compiler.pause import pause
from tests.compiler.helpers import captured


@pytest.mark.parametrize("samples", [3, 1000])
def test_a_program_goes_on_from_a_pause_with_what_was_written_there(samples):
    def function(x, scale):
        doubled, seen, given = 2 * x, x * scale, torch.zeros_like(x)
        pause([given])
        return seen, given, doubled + given + x * scale

    x, scale = torch.arange(samples, dtype=torch.float32), torch.tensor(3.0)
    program, (seen, given, result) = captured(function, x, scale, samples=[x])

    def at_pause():
        given.add_(seen + 1)
        scale.fill_(10)

    program.replay(at_pause)
    assert result.equal(2 * x + (3 * x + 1) + 10 * x)
