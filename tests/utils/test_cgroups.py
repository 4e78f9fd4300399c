"""The limits of a nested cgroup, as Slurm makes them."""

import pytest
import torch

from ppo_lab.utils import cgroups
from ppo_lab.utils.memory import available_bytes
from tests.files import write

# A job with one core and 1,000 bytes, of which 900 are in use and 700 of those are page cache. Its step has no limit.
VERSION_2 = {
    "membership": "0::/slurm/job/step\n",
    "slurm/job/cpu.max": "100000 100000\n",
    "slurm/job/step/cpu.max": "max 100000\n",
    "slurm/job/memory.max": "1000\n",
    "slurm/job/memory.current": "900\n",
    "slurm/job/memory.stat": "anon 200\ninactive_file 100\nactive_file 600\n",
    "slurm/job/step/memory.max": "max\n",
}
VERSION_1 = {
    "membership": "4:memory:/slurm/job/step\n3:cpu,cpuacct:/slurm/job/step\n2:cpuset:/other\n",
    "cpu/slurm/job/cpu.cfs_quota_us": "50000\n",
    "cpu/slurm/job/cpu.cfs_period_us": "100000\n",
    "cpu/slurm/job/step/cpu.cfs_quota_us": "-1\n",
    "cpu/slurm/job/step/cpu.cfs_period_us": "100000\n",
    "memory/slurm/job/memory.limit_in_bytes": "1000\n",
    "memory/slurm/job/memory.usage_in_bytes": "900\n",
    "memory/slurm/job/memory.stat": "inactive_file 0\nactive_file 0\ntotal_inactive_file 100\ntotal_active_file 600\n",
}


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1], ids=["v2", "v1"])
def test_a_limit_above_this_process_holds_and_page_cache_is_free(files, tmp_path, monkeypatch):
    for name, text in files.items():
        write(tmp_path / name, text)
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)), raising=False)
    assert (cgroups.usable_cores(), available_bytes(torch.device("cpu"))) == (1, 800)
