"""Unpacks a commit's `ppo_lab` and `variants`, so that a process can import them in place of the checkout's."""

import io
import subprocess
import tempfile
import zipfile
from pathlib import Path

from benchmarks.common import ROOT

CACHE = ROOT / ".bench_cache"


class UnknownCommit(ValueError):
    """The name leads to no commit that has the package."""


def unpack(commit: str, cache: Path = CACHE) -> Path:
    """The folder that holds the commit's files. It is made once, so the kernels that are compiled there stay cached."""
    found = _git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{commit}^{{commit}}")
    if found.returncode:
        raise UnknownCommit(f"git knows no commit {commit!r} here. Check the name, or fetch it.")
    sha = found.stdout.decode().strip()
    folder = cache / sha
    if not folder.is_dir():
        archive = _git("archive", "--format=zip", sha, "ppo_lab", "variants")
        if archive.returncode:
            raise UnknownCommit(f"The commit {commit!r} lacks ppo_lab or variants. Choose a later one.")
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:  # an interruption must not leave half a package
            zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(Path(scratch, sha))
            Path(scratch, sha).rename(folder)
    return folder


def _git(*arguments: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True)
