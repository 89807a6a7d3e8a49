import zlib

import numpy as np
import pytest

import pyembed as pe
from pyembed._kernels import runtime


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run tests/slow")
    parser.addoption("--isa", help="of the tests that run on each ISA, keep only this one's")


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "slow" and not config.getoption("--slow")) or None


def pytest_collection_modifyitems(config, items):
    if chosen := config.getoption("--isa"):
        chosen = pe.available_isas()[0] if chosen == "best" else chosen
        if chosen not in pe.available_isas():
            raise pytest.UsageError(
                f"--isa must be best or one of {', '.join(pe.available_isas())}"
            )
        items[:] = [
            item
            for item in items
            if not hasattr(item, "callspec") or item.callspec.params.get("isa", chosen) == chosen
        ]


@pytest.fixture(params=["avx512", "avx2", "sse4", "neon", "scalar"])
def isa(request):
    if request.param not in pe.available_isas():
        pytest.skip(f"this machine cannot run {request.param}")
    with pe.use_isa(request.param):
        yield request.param


@pytest.fixture(params=list(runtime.tuning_records()))
def tuning(request):
    """Each microarchitecture's record. Calling the fixture changes some of its fields."""
    before, record = runtime.get_tuning(), runtime.tuning_records()[request.param]
    runtime.set_tuning(record)
    yield lambda **fields: runtime.set_tuning(record | fields)
    runtime.set_tuning(before)


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture(autouse=True)
def restore_threads():
    before = pe.get_num_threads()
    yield
    pe.set_num_threads(before)
