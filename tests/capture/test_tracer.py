"""A rehearsal goes wrong where a CUDA graph would, and the checks around a capture catch it."""

import pytest
import torch

from ppo_lab.capture.audit import audit
from ppo_lab.capture.backend import Capturable
from ppo_lab.capture.cuda import Cuda
from ppo_lab.capture.graph import Graph
from ppo_lab.capture.rehearsal import Rehearsal
from ppo_lab.capture.search import Scope
from ppo_lab.errors import UnsupportedError


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    return (Rehearsal if request.param == "cpu" else Cuda)(torch.device(request.param))


def owning_itself(fn):
    return Capturable(fn, scope=Scope([fn], ["__call__"]))


def test_capturing_does_no_work(backend):
    count = torch.zeros(1, device=backend.device)
    graph = Graph(Capturable(lambda: [count.add_(1) * 2]), backend, "test")
    assert count.item() == 0
    graph.replay()
    graph.replay()
    assert (count.item(), graph.outputs[0].item()) == (2, 4)


def test_a_python_value_is_frozen_and_found_out(backend):
    x, scale = torch.ones(1, device=backend.device), [2.0]
    graph = Graph(owning_itself(lambda: [x * scale[0]]), backend, "test")
    assert graph.stale_line() is None
    scale[0] = 3.0
    graph.replay()
    assert graph.outputs[0].item() == 2
    assert "test_tracer.py" in graph.stale_line()


def test_an_address_goes_stale_and_is_found_out(backend):
    x = torch.ones(1, device=backend.device)
    graph = Graph(owning_itself(lambda: [x + 1]), backend, "test")
    x.data = torch.full_like(x, 5)
    graph.replay()
    assert graph.outputs[0].item() == 2
    assert "test_tracer.py" in graph.stale_line()


def test_an_output_is_overwritten(backend):
    x = torch.ones(1, device=backend.device)
    graph = Graph(owning_itself(lambda: [x + 1]), backend, "test")
    graph.replay()
    kept = graph.outputs[0]
    x.fill_(7)
    graph.replay()
    assert kept.item() == 8


def test_a_host_sync_is_refused(backend):
    x = torch.ones(1, device=backend.device)
    with pytest.raises(UnsupportedError, match=r"host sync.*test_tracer\.py"):
        Graph(Capturable(lambda: [x * x.item()]), backend, "test")
    with pytest.raises(RuntimeError, match="not permitted"):
        Rehearsal(backend.device).capture(Capturable(lambda: [x * x.item()]), "test")


def test_the_self_check_catches_what_the_audit_misses(backend):
    x = torch.ones(1, device=backend.device)

    def differs_when_recorded():
        calls.append(None)
        return [x * (2 if len(calls) == 3 + (backend.device.type == "cuda") else 1)]

    calls = []
    with pytest.raises(UnsupportedError, match="did not agree"):
        Graph(Capturable(differs_when_recorded), backend, "test")


def test_replays_draw_the_numbers_that_eager_torch_would(backend):
    def draw():
        return [torch.randn(5, device=backend.device)]

    torch.manual_seed(0)
    expected = [draw()[0] for _ in range(3)]
    torch.manual_seed(0)
    graph = Graph(Capturable(draw), backend, "test")
    for numbers in expected:
        graph.replay()
        assert torch.equal(graph.outputs[0], numbers)


def test_undoing_one_row_copies_one_row(backend):
    store, row = torch.zeros(1000, 3, device=backend.device), torch.zeros(1, dtype=torch.int64, device=backend.device)

    def advance():
        for _ in range(2):
            store.index_copy_(0, row, torch.ones(1, 3, device=backend.device))
        row.add_(1)
        return []

    trial = audit(Capturable(advance), backend)
    assert sum(write.saved.numel() for write in trial.writes) == 2 * 3 + 1
    assert (store.count_nonzero().item(), row.item()) == (0, 0)
