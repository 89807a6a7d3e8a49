"""How many cores the process may use: affinity, OpenMP's binding and containers' quotas."""

import ctypes.util
import os
import sys

import pytest
from helpers import run_python

from pyembed._runtime.cores import usable_cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100"}


@pytest.mark.parametrize(
    ("groups", "mount", "files", "cores"),
    [
        ("0::/a/b", "", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", "", {"cpu.max": "max 100000"}, 8),
        ("0::/", "", {"cpu.max": "100 0"}, 8),
        ("0::/a:b", "/ {}/unified rw - cgroup2 none rw", {"unified/a:b/cpu.max": "4 2"}, 2),
        ("3:cpu,cpuacct:/x", "", v1("cpu,cpuacct", "50"), 1),
        ("3:cpuacct,cpu:/x", "", v1("cpu,cpuacct/x", "200"), 2),
        ("3:cpu,cpuacct:/x\n0::/", "", v1("cpu/x", "200"), 2),
        ("3:cpuset:/", "", v1("cpu", "200"), 8),
        ("3:cpu:/", "", v1("cpu", "-1"), 8),
        (
            "3:cpuacct,cpu:/pod/job",
            r"/pod {}/my\040groups rw shared:1 - cgroup cgroup rw,cpuacct,cpu",
            v1("my groups/job", "300"),
            3,
        ),
        ("nonsense", "nonsense", {}, 8),
    ],
)
def test_container_quotas(tmp_path, groups, mount, files, cores):
    about = {"self/cgroup": groups, "self/mountinfo": "36 27 0:32 " + mount.format(tmp_path)}
    for name, text in (files | about).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(8, tmp_path, tmp_path / "self") == cores


def test_affinity():
    code = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); import pyembed"
    assert run_python(code + "; print(pyembed.get_num_threads())").stdout == "1\n"


LOAD_OPENMP = "ctypes.CDLL('libgomp.so.1')"
IMPORT = "import numpy as np, pyembed as pe"
REPORT = """
own, default, others = os.sched_getaffinity(0), pe.get_num_threads(), os.listdir("/proc/self/task")
pe.set_num_threads(2)
pe.embedding_bag(np.zeros((2000, 50), "i4"), np.ones((100, 64), "f4"))
(worker,) = set(os.listdir("/proc/self/task")) - set(others)
time.sleep(0.1)
print(len(own), default, sorted(os.sched_getaffinity(int(worker))))
"""


@pytest.fixture
def cores():
    if not ctypes.util.find_library("gomp") or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs libgomp and two cores")
    return sorted(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("steps", "variable", "value"),
    [
        ((LOAD_OPENMP, IMPORT), "OMP_PROC_BIND", "true"),
        ((LOAD_OPENMP, IMPORT), "OMP_PLACES", "threads"),
        ((LOAD_OPENMP, IMPORT), "GOMP_CPU_AFFINITY", "{0}"),
        ((IMPORT, LOAD_OPENMP), "GOMP_CPU_AFFINITY", "{1} {0}"),
    ],
)
def test_workers_get_the_cores_of_the_process_when_openmp_binds_the_caller(
    cores, steps, variable, value
):
    code = "\n".join(["import ctypes, os, time", *steps, REPORT])
    printed = run_python(code, **{variable: value.format(*cores)}).stdout
    assert printed == f"1 {usable_cores(len(cores))} {cores}\n"


def test_a_process_that_was_given_one_core_keeps_to_it_beside_openmp(cores):
    pin = f"import ctypes, os, time; os.sched_setaffinity(0, {cores[-1:]})"
    printed = run_python("\n".join([pin, LOAD_OPENMP, IMPORT, REPORT]), OMP_PROC_BIND="true").stdout
    assert printed == f"1 1 {cores[-1:]}\n"
