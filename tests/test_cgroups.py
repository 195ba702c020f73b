import os

import pytest

from fedalign.errors import InputError
from fedalign.util import cgroups
from tests import toys

V2 = "30 25 0:26 {root} {folder}/unified rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = """\
31 25 0:27 {root} {folder}/memory rw shared:5 - cgroup cgroup rw,memory
32 25 0:28 {root} {folder}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
33 25 0:29 / {folder}/cpuset rw - cgroup cgroup rw,cpuset"""
UNLIMITED = 9223372036854771712


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def lay_out(groups, mounts, files, root="/"):
        mounts = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mounts.format(root=root, folder=tmp_path)
        for name, content in (files | {"cgroup": groups, "mountinfo": mounts}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return cgroups.memory_bytes(), cgroups.core_count()

    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)
    return lay_out


def test_version_2_takes_the_lowest_limit_above_the_process(machine):
    files = {
        "unified/slurm/memory.max": 9000,
        "unified/slurm/job/memory.max": 4000,
        "unified/slurm/job/task/memory.max": "max",
        "unified/slurm/other/memory.max": 1,
        "unified/slurm/job/cpu.max": "max 100000",
        "unified/slurm/job/task/cpu.max": "300000 100000",
    }
    assert machine("0::/slurm/job/task", V2, files) == (4000, 3)


@pytest.mark.parametrize(("root", "job"), [("/", "slurm/job"), ("/slurm", "job"), ("/slurm/job", ".")])
def test_version_1_is_found_wherever_its_tree_is_mounted(machine, root, job):
    files = {
        f"memory/{job}/memory.limit_in_bytes": 5000,
        f"memory/{job}/task/memory.limit_in_bytes": UNLIMITED,
        f"cpu,cpuacct/{job}/cpu.cfs_quota_us": 20_000,
        f"cpu,cpuacct/{job}/cpu.cfs_period_us": 100_000,
        f"cpu,cpuacct/{job}/task/cpu.cfs_quota_us": -1,
        f"cpu,cpuacct/{job}/task/cpu.cfs_period_us": 100_000,
    }
    groups = "4:memory:/slurm/job/task\n3:cpuset:/\n2:cpu,cpuacct:/slurm/job/task\n0::/"
    assert machine(groups, f"{V1}\n{V2}", files, root) == (5000, 1)


def test_without_a_limit_the_machine_counts(machine):
    bare = cgroups.memory_bytes(), cgroups.core_count()
    assert bare == (os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), 64)
    assert machine("4:memory:/", V1, {"memory/memory.limit_in_bytes": UNLIMITED}) == bare


def test_a_run_that_would_not_fit_its_container_is_refused(machine, tmp_path):
    machine("0::/", V2, {"unified/memory.max": 1000})
    with pytest.raises(InputError, match="GB of memory"):
        toys.run(tmp_path / "run")
