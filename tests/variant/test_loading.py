"""Finding, combining and configuring variants."""

from importlib import import_module

import pytest

import ppo_lab
from tests.cli.helpers import QUICK
from tests.files import DUAL_CLIP, write
from tests.helpers import ROOT, build, gap, python


def test_a_users_file_runs_compiled_by_name_or_path(here):
    path = write(here / "variants" / "mine.py", DUAL_CLIP)
    by_name, by_path, eager, plain = (
        build(**settings).learn(96)
        for settings in ({"variant": "mine"}, {"variant": path}, {"variant": "mine", "engine": "eager"}, {})
    )
    assert set(by_name.engines.values()) == {"cpu_graph"}
    assert gap(by_name, by_path) == 0
    assert gap(by_name, eager) < 1e-5 < 1e-4 < gap(by_name, plain)
    assert gap(build(variant="mine", variant_kwargs={"floor": 100}).learn(96), plain) < 1e-5


def test_an_edited_file_is_read_again(here):
    path = write(here / "v.py", DUAL_CLIP)
    build(variant=path)
    write(path, DUAL_CLIP.replace("1.01", "2.02"))
    assert build(variant=path)._lab_parts.trainer.variant.options() == {"floor": 2.02}


def test_a_local_file_that_hides_a_built_in_one_gets_a_notice_if_it_differs(here, caplog):
    write(here / "variants" / "ppo.py", (ROOT / "variants" / "ppo.py").read_text())
    write(here / "variants" / "spo.py", DUAL_CLIP)
    build(variant="ppo")
    assert "hides" not in caplog.text
    assert build(variant="spo")._lab_parts.trainer.variant.options() == {"floor": 1.01}
    assert "hides" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def broken(:\n", r"SyntaxError.*v\.py:1"),
        ("import ppo_lab\n1 / 0\n", r"ZeroDivisionError.*v\.py:2"),
        ("import ppo_lab\n", "one subclass.*none"),
        ("from ppo_lab import Variant\nclass A(Variant): ...\nclass B(Variant): ...\n", "has A, B"),
        (
            "from ppo_lab import Variant\nclass A(Variant):\n  def surogate(self, b): ...\n  def setup(self, p): ...\n",
            "Did you mean 'surrogate'",
        ),
        ("from ppo_lab import Variant\nclass A(Variant):\n  needed: int\n", "needed"),
    ],
)
def test_a_broken_file_is_named(here, text, message):
    with pytest.raises(ValueError, match=message):
        build(variant=write(here / "v.py", text))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"variant": "ppo_split_optm"}, "Did you mean 'ppo_split_optim'"),
        ({"variant": "ppo_split_optim", "variant_kwargs": {"critic_epochs": 2}}, "Did you mean 'critic_n_epochs'"),
        ({"variant": "ppo_split_optim", "variant_kwargs": {"critic_batch_size": -1}}, "critic_batch_size must"),
        ({"variant": "ppo_split_optim", "variant_kwargs": {"critic_optimizer": "Adan"}}, "Did you mean 'Adam'"),
        ({"variant": "ppo_split_optim", "variant_kwargs": {"critic_optimizer": "LBFGS"}}, "closure"),
        ({"variant": "spo+spo"}, "twice"),
        ({"variant": "nowhere.py"}, "Unknown variant file"),
        ({"variant": ppo_lab.Variant()}, "Variant class"),
        ({"max_mult": 0.5}, "max_mult must"),
        ({"max_mult": float("nan")}, "max_mult must"),
        ({"micro_batch_size": 0}, "micro_batch_size must"),
        ({"n_steps": -4}, "n_steps must"),
        ({"tail": "dorp"}, "Did you mean 'drop'"),
        ({"engine": "cpu_kernel"}, "Did you mean 'cpu_kernels'"),
        ({"policy": "MlpPolcy"}, "Did you mean 'MlpPolicy'"),
    ],
)
def test_mistakes_get_one_line(settings, message):
    with pytest.raises(ValueError, match=message) as caught:
        build(**settings)
    assert "\n" not in str(caught.value)


def test_two_parts_may_not_replace_the_same_method(here):
    with pytest.raises(ValueError, match="more than one part replaces surrogate"):
        build(variant=f"spo+{write(here / 'v.py', DUAL_CLIP)}")


def test_extra_losses_add_up(here):
    text = "import ppo_lab\nclass {0}(ppo_lab.Variant):\n  def extra_loss(self, b): return -{1} * b.entropy\n"
    both = f"{write(here / 'a.py', text.format('A', 0.1))}+{write(here / 'b.py', text.format('B', 0.2))}"
    assert gap(build(variant=both, ent_coef=0.0).learn(96), build(ent_coef=0.3).learn(96)) < 1e-5


HALF = """import ppo_lab


class Half(ppo_lab.Variant):
    def surrogate(self, batch):
        return super().surrogate(batch) / 2


"""


@pytest.mark.slow
def test_a_script_without_a_main_guard_resumes_without_training_again(here):
    write(here / "half.py", HALF + "from ppo_lab import main as start\nstart(Half)\n")
    python("half.py", *QUICK.split(), "--name", "a")
    folder = here / "runs/CartPole-v1/a/seed-0"
    assert ppo_lab.PPO.resume(folder, total_timesteps=96).num_timesteps == 96
    assert list(here.glob("runs/*/*/seed-*")) == [folder]


@pytest.mark.slow
def test_a_script_that_trains_by_itself_is_never_run_again(here):
    training = "ppo_lab.PPO('MlpPolicy', 'CartPole-v1', n_steps=64, n_epochs=1, variant=Half).learn(64, run_dir='a')"
    write(here / "half.py", f"{HALF}# No ppo_lab.main(Half) under __main__ here.\n{training}\n")
    python("half.py")
    with pytest.raises(ppo_lab.UsageError, match="Pass variant="):
        ppo_lab.PPO.resume("a")


def test_a_class_from_an_imported_module_is_found_again(here, monkeypatch):
    write(here / "imported_half.py", HALF)
    monkeypatch.syspath_prepend(here)
    variant = import_module("imported_half").Half
    ppo_lab.PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, variant=variant).learn(64, run_dir="a")
    assert ppo_lab.PPO.resume("a", total_timesteps=128).num_timesteps == 128
