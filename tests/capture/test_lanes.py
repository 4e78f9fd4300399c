"""Operators that run side by side give what they give one after another."""

from itertools import combinations

import pytest
import scipy.constants
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ppo_lab
from ppo_lab.capture import cuda, rehearsal
from ppo_lab.capture.backend import Capturable
from ppo_lab.capture.graph import Graph
from ppo_lab.capture.lanes import Access, Lanes, access_of, launches_nothing, storages_overlap
from ppo_lab.capture.search import Scope
from ppo_lab.compiler.dispatch import storage_of
from ppo_lab.errors import UnsupportedError
from tests.helpers import SMALL, build, gap
from tests.layers import extractor

STORAGES = st.sets(st.integers(0, 7), max_size=2)


def predecessors(places):
    """For each operator, all those that its lane and its waits make it follow."""
    found, latest = [], {}
    for number, (lane, waits_for) in enumerate(places):
        direct = [*waits_for, *([latest[lane]] if lane in latest else [])]
        found.append(set(direct).union(*(found[each] for each in direct)))
        latest[lane] = number
    return found


@settings(max_examples=200)
@given(program=st.lists(st.builds(Access, STORAGES, STORAGES), min_size=5, max_size=30), count=st.integers(1, 5))
def test_two_operators_keep_their_order_if_one_writes_what_the_other_uses(program, count):
    before = predecessors(list(map(Lanes(count).place, program)))
    for (first, one), (second, other) in combinations(enumerate(program), 2):
        if one.writes & (other.reads | other.writes) or one.reads & other.writes:
            assert first in before[second]


def test_two_networks_on_one_input_get_a_lane_each():
    layers = ["x a", "a b", "x c", "c d", "bd e"]
    places = map(Lanes(4).place, (Access(*map(set, layer.split())) for layer in layers))
    assert list(places) == [(0, []), (0, []), (1, []), (1, []), (1, [1])]


def test_a_view_launches_nothing_unless_it_may_copy():
    aten = torch.ops.aten
    assert all(map(launches_nothing, (aten.t.default, aten.detach.default, aten._unsafe_view.default)))
    assert not any(map(launches_nothing, (aten.reshape.default, aten.to.dtype, aten.add_.Tensor)))


def test_memory_that_two_storages_share_is_found():
    whole = torch.zeros(8).numpy()
    assert storages_overlap(map(torch.from_numpy, (whole[4:], whole[:5])))
    assert not storages_overlap(map(torch.from_numpy, (whole[4:], whole[:4])))


def in_another_order(ops):
    """Always the last operator that the lanes allow."""
    lanes, places = Lanes(4), []
    for traced in ops:
        places.append(lanes.place(access_of(traced.op, traced.args, traced.kwargs)))
        lanes.note_written(map(storage_of, traced.results.values()))
    left, done = dict(enumerate(predecessors(places))), []
    while left:
        done.append(max(number for number, before in left.items() if before.issubset(done)))
        del left[done[-1]]
    return [ops[number] for number in done]


def with_dropout_and_batch_norm(engine):
    layers = extractor(lambda: torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.BatchNorm1d(8)))
    return build(case="box", engine=engine, policy_kwargs=layers, variant="ppo_kl_penalty", micro_batch_size=8)


def on_tensors(engine):
    return ppo_lab.PPO("MlpPolicy", ppo_lab.make_env("CartPole-v1", 4, backend="tensor"), engine=engine, **SMALL)


@pytest.mark.parametrize("make", [with_dropout_and_batch_norm, on_tensors])
def test_another_order_that_the_lanes_allow_trains_to_the_same_bytes(make, monkeypatch):
    in_order, replay, orders = make("rehearsal").learn(128), rehearsal.replay, {}

    def reordered(ops):
        if id(ops) not in orders:
            orders[id(ops)] = ops, in_another_order(ops)
        replay(orders[id(ops)][1])

    monkeypatch.setattr(rehearsal, "replay", reordered)
    assert gap(make("rehearsal").learn(128), in_order) == 0
    assert max(sum(a is not b for a, b in zip(*pair, strict=True)) for pair in orders.values()) > 40


@pytest.fixture
def spread(monkeypatch):
    """One entry for each function that is captured on several streams."""
    calls, run = [], cuda._OnStreams.run
    monkeypatch.setattr(cuda._OnStreams, "run", lambda self, fn: calls.append(fn) or run(self, fn))
    return calls


@pytest.mark.gpu
@pytest.mark.parametrize("make", [with_dropout_and_batch_norm, on_tensors])
def test_several_streams_train_to_the_bytes_of_one(make, spread, monkeypatch):
    several = make("cuda_graph").learn(512)
    assert spread
    spread.clear()
    monkeypatch.setattr(cuda.Cuda, "free_bytes", lambda self: 2**30)
    assert gap(make("cuda_graph").learn(512), several) == 0
    assert not spread


@pytest.mark.gpu
def test_quick_operators_wait_for_slow_ones(spread):
    large, total = torch.randn(1024, 1024, device="cuda"), torch.zeros((), device="cuda")

    def fn():
        sums = []
        for _ in range(12):
            sums.append((large @ large.t() * total).mean())
            total.add_(1)
            sums.append(total * 2)
        return [torch.stack(sums)]

    graph = Graph(Capturable(fn), cuda.Cuda(torch.device("cuda")), "test")
    assert spread
    expected = [fn()[0] for _ in range(20)]
    total.zero_()
    for each in expected:
        graph.replay()
        assert torch.equal(graph.outputs[0], each)


@torch.library.custom_op("test_lanes::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("first", "is_spread"), [(torch.neg, True), (doubled, False), (lambda x: x * scipy.constants.pi, False)]
)
def test_code_that_could_launch_unseen_kernels_keeps_to_one_stream(first, is_spread, spread):
    x = torch.ones(2, device="cuda")

    def fn():
        return [first(x), *(x + number for number in range(50))]

    Graph(Capturable(fn, Scope([fn], ["__call__"])), cuda.Cuda(torch.device("cuda")), "test")
    assert bool(spread) == is_spread


@pytest.mark.gpu
@pytest.mark.parametrize("spoil", [lambda x: x.item(), lambda x: {}["only while capturing"]])
def test_the_streams_work_after_a_capture_failed_on_them(spoil, spread):
    x = torch.ones((), device="cuda")

    def fn(spoil=None):
        results = [x + number for number in range(50)]
        if spoil and torch.cuda.is_current_stream_capturing():
            spoil(results[-1])
        return results

    with pytest.raises(UnsupportedError, match="the capture failed"):
        Graph(Capturable(lambda: fn(spoil)), cuda.Cuda(torch.device("cuda")), "test")
    graph = Graph(Capturable(fn), cuda.Cuda(torch.device("cuda")), "test")
    x.fill_(5)
    graph.replay()
    assert (len(spread), torch.stack(graph.outputs).tolist()) == (2, list(range(5, 55)))
