import signal
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

import pyembed as pe
from pyembed._kernels import runtime

# pytest put this folder there, where tests/torch would pass for torch when that is not installed.
sys.path[:] = [each for each in sys.path if Path(each) != Path(__file__).parent]


signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the files that are marked slow")
    parser.addoption("--isa", help="of the tests that run on each ISA, keep only this one's")


def pytest_ignore_collect(collection_path, config):
    """Slow files import packages that the quick suite does without, so they are only read."""
    if collection_path.match("test_*.py") and not config.getoption("--slow"):
        return b"pytest.mark.slow" in collection_path.read_bytes() or None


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


@pytest.fixture
def purchases(tmp_path):
    """300 purchases of 40 products by 20 households."""
    path, numbers = tmp_path / "purchases.csv", np.arange(300)
    rows = np.column_stack([numbers * 7 % 20, numbers**2 % 3 + numbers % 38])
    np.savetxt(path, rows, "%d", ",", header="household_id,product_id", comments="")
    return path
