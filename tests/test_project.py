"""The package as it is built and installed."""

import shutil
import subprocess
import sysconfig
import venv

import pytest

from tests.cli.helpers import QUICK
from tests.helpers import ROOT, python


def test_imports_point_down():
    script = "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports(no_cache=True))"
    assert "4 kept, 0 broken" in python("-c", script, cwd=ROOT).stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_from_anywhere(tmp_path, source):
    checkout, elsewhere, prefix = tmp_path / "checkout", tmp_path / "elsewhere", tmp_path / "env"
    for name in ("ppo_lab", "variants"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    if source == "wheel":
        python("-m", "build", "--wheel", "--outdir", tmp_path, checkout)
        [target] = tmp_path.glob("*.whl")
    else:
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
            subprocess.run(["git", *command.split()], cwd=checkout, check=True)
        target = f"git+{checkout.as_uri()}"
    venv.create(prefix)
    python("-m", "pip", "--python", prefix / "bin" / "python", "install", "--no-deps", target)
    [packages] = prefix.glob("lib/*/site-packages")
    # The dependencies are borrowed. A plain path does not run the hooks of this checkout's editable install.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shipped = {
        path.relative_to(packages)
        for path in (packages / "ppo_lab").rglob("*")
        if path.suffix in (".py", ".typed", ".yml")
    }
    assert shipped == {path.relative_to(checkout) for path in (checkout / "ppo_lab").rglob("*") if path.is_file()}
    elsewhere.mkdir()
    for folder in (elsewhere, checkout):
        command = [
            prefix / "bin" / "ppo-lab",
            "train",
            "--variant",
            "ppo_split_optim",
            "--engine",
            "eager",
            *QUICK.split(),
        ]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        assert len(list(folder.glob("runs/*/ppo_split_optim*/seed-0/model.zip"))) == 1
