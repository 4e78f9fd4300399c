import errno
import os
import shutil
import types
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import cython_blas
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn

import ppo_lab
from ppo_lab.engines.eager import EagerEngine
from ppo_lab.engines.kernels import dense, jit
from tests.helpers import MLP_CASES, ROOT, Hooks, against_eager, build, first_phase, gap, python, updater_of, weights

WIDTHS = st.lists(st.integers(1, 70), max_size=3)


def test_tanh_is_accurate_to_float32():
    x = np.concatenate([np.linspace(-12, 12, 200_001), np.geomspace(1e-30, 1, 1000), [np.inf, -np.inf, np.nan]])
    result = x.astype(np.float32)
    dense.tanh(result)
    np.testing.assert_allclose(result, np.tanh(x), rtol=4e-7)


@given(
    case=st.sampled_from(MLP_CASES),
    actor=WIDTHS,
    critic=WIDTHS,
    activation=st.sampled_from([nn.Tanh, nn.ReLU]),
    size=st.sampled_from([1, 2, 17, 64, 777, 1500]),
    clip_range_vf=st.sampled_from([None, 0.05]),
    variant=st.sampled_from(["ppo", "spo"]),
)
def test_gradients_equal_autograds(case, actor, critic, activation, size, clip_range_vf, variant):
    policy_kwargs = {"net_arch": {"pi": actor, "vf": critic}, "activation_fn": activation}
    model = build(case=case, policy_kwargs=policy_kwargs, variant=variant, engine="cpu_kernels").learn(32, Hooks())
    for parameter in model.policy.parameters():  # far enough from the rollout's weights that clips bite
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    engines = model._lab_trainer.engines
    updater, samples = updater_of(model, clip_range_vf), model.rollout_buffer.flatten(upload=False)
    job = updater.inputs(
        replace(first_phase(updater, samples), batch_size=size),
        replace(samples, capacity=size, ragged=True),
    )
    indices, found = np.random.randint(32, size=size), []
    eager = EagerEngine(engines.context)
    for engine in (eager, engines):
        update_step = engine.update_step(job)
        stats = np.asarray(update_step.gradient(update_step.order(indices)))
        grads = [p.grad if engine is eager else update_step._grads[p] for p in model.policy.parameters()]
        found.append((stats, torch.cat([grad.flatten() for grad in grads]).numpy()))
    assert engines.names["update"] == "cpu_kernels"
    for expected, got in zip(*found, strict=True):
        np.testing.assert_allclose(got, expected, atol=3e-5 * max(1, np.abs(expected).max()))


def test_the_kernels_work_in_place_on_torchs_state():
    model = build().learn(32)
    parameter = model.policy.action_net.weight
    state = model.policy.optimizer.state[parameter]
    before = [parameter.data_ptr(), state["exp_avg"].data_ptr()]
    model.learn(32)
    assert [parameter.data_ptr(), state["exp_avg"].data_ptr()] == before
    assert state["step"] == 8


def test_an_observation_of_the_wrong_size_never_reaches_raw_memory():
    with pytest.raises(ValueError, match="2 features, and its space has 3"):
        build()._lab_trainer.engines.act(np.zeros((2, 2), np.float32))
    with pytest.raises(ValueError, match="outside its discrete space"):
        build(case="multi_binary")._lab_trainer.engines.act(np.array([0, 4]))


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["ppo", "spo", "ppo_split_optim"])
def test_the_bytes_do_not_depend_on_threads_or_their_timing(variant, monkeypatch, helpers_woken):
    def trained(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)  # the kernels' threads alone
        env = ppo_lab.make_env("Pendulum-v1", 700, backend="tensor")
        model = ppo_lab.PPO("MlpPolicy", env, n_steps=4, batch_size=1300, variant=variant, engine="cpu_kernels", seed=0)
        helpers_woken.clear()
        model.learn(5000)
        assert bool(helpers_woken) == (threads > 1)
        return weights(model).numpy().tobytes()

    assert len({trained(threads) for threads in (1, 2, 2, 8, 8)}) == 1


def test_a_wide_network_steps_on_two_threads_as_eager_does(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert gap(*against_eager("cpu_kernels", steps=64, policy_kwargs={"net_arch": [401, 333]})) < 1e-4


@pytest.mark.slow
def test_several_runs_compile_at_once_from_an_install_that_cannot_be_written(tmp_path):
    shutil.copytree(ROOT / "ppo_lab", tmp_path / "ppo_lab", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "variants", tmp_path / "variants")
    (tmp_path / "ppo_lab/engines/kernels/__pycache__").touch()  # a file in the way stops root too
    env = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    env |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "HOME": str(tmp_path)}
    script = "import ppo_lab; m = ppo_lab.PPO('MlpPolicy', 'CartPole-v1', n_steps=64, seed=0, engine='cpu_kernels')\n"
    script += "print(m.learn(64).policy.parameters_to_vector().sum())"
    with ThreadPoolExecutor() as pool:
        first = list(pool.map(lambda _: python("-c", script, cwd=tmp_path, env=env), range(2)))
    later = python("-c", script, cwd=tmp_path, env=env)
    assert any("Compiling" in run.stderr for run in first)
    assert "Compiling" not in later.stderr
    assert {run.stdout for run in first} == {later.stdout}


def test_tanh_saturates_as_torchs_does():
    x = np.linspace(3, 40, 100_001, dtype=np.float32)
    result = x.copy()
    dense.tanh(result)
    assert result.max() == 1
    assert (result[x > 9.02] == 1).all()
    assert np.mean(result != np.tanh(x.astype(np.float64)).astype(np.float32)) < 0.01


def add_one(x):
    return x + 1


@pytest.fixture
def compile_afresh(tmp_path, monkeypatch):
    """Makes a new kernel of `add_one`, as a new process would, with its cache in an empty folder."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return lambda: jit.kernel(types.FunctionType(add_one.__code__, globals()))


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("kept", [0, 30])
def test_a_damaged_cache_is_compiled_again_and_mended(compile_afresh, tmp_path, suffix, kept):
    assert compile_afresh()(1) == 2
    [path] = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[:kept])
    assert compile_afresh()(1) == 2
    later = compile_afresh()
    assert (later(1), sum(later.stats.cache_hits.values())) == (2, 1)


def test_a_full_disk_only_costs_the_cache(compile_afresh, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert compile_afresh()(1) == 2


@pytest.mark.slow
def test_each_processor_has_cache_files_of_its_own():
    script = "from ppo_lab.engines.kernels import dense; print(dense.tanh.py_func.__qualname__)"
    other = python("-c", script, env=os.environ | {"NUMBA_CPU_NAME": "generic"}).stdout.strip()
    assert other.startswith("tanh_")
    assert other != dense.tanh.py_func.__qualname__


def test_a_blas_with_64_bit_integers_is_left_alone(monkeypatch):
    signature = '<capsule object "void (char *, char *, int64_t *, int64_t *, int64_t *, float *)">'
    monkeypatch.setitem(cython_blas.__pyx_capi__, "sgemm", signature)
    assert set(build().learn(32).engines.values()) == {"eager"}
    with pytest.raises(ValueError, match="64-bit integers"):
        build(engine="cpu_kernels")


def test_blas_gets_its_threads_back_after_two_models_that_overlap():
    def threads():
        return [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]

    first, second = (build(engine="cpu_kernels")._lab_trainer.engines.running() for _ in range(2))
    with threadpool_limits(2, "blas"):
        before = threads()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert min(threads()) == 1
        second.__exit__(None, None, None)
        assert threads() == before
