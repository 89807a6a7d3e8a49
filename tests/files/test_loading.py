"""What `load` gives stays right, whatever then happens to the file or to its memory."""

import ctypes
import errno
import multiprocessing
import os
import pickle
import shutil
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import xxhash
from helpers import W, run_python
from numpy.testing import assert_array_equal

import pyembed as pe
from pyembed._files import checksums
from pyembed._files.table_file import open_tables
from pyembed._store import mapping

MIB = 1 << 20
ROWS = np.arange(80_000, dtype="f4").reshape(-1, 8)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def path(tmp_path):
    pe.save(tmp_path / "t", {"w": W, "rows": ROWS, "keys": pe.Vocabulary(["a", "b"])})
    return tmp_path / "t"


def scribble_on(table):
    """As torch does, which takes no notice of NumPy's flag."""
    ctypes.memset(table.packed.ctypes.data, 0, table.packed.shape[1])


@pytest.mark.parametrize("size", [0, 10, 500_000])
def test_the_file_may_be_overwritten_in_place(path, size):
    loaded = pe.load(path)
    path.write_bytes(b"\x7f" * size)
    assert_array_equal(loaded["rows"].dequantize(), ROWS)
    assert loaded["keys"].rows("b") == 1


def test_a_load_beside_cp_gives_one_version_or_an_error(path):
    pe.save(other := path.with_name("next"), {"rows": -ROWS})
    first = shutil.copy(path, path.with_name("first"))
    copier = threading.Thread(target=lambda: [shutil.copy(f, path) for f in [other, first] * 100])
    copier.start()
    while copier.is_alive():
        try:
            rows = pe.load(path)["rows"].dequantize()
        except ValueError:
            continue
        assert np.array_equal(rows, ROWS) or np.array_equal(rows, -ROWS)
    assert_array_equal(pe.load(path)["rows"].dequantize(), ROWS)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("size", [0, 1, MIB - 1, MIB, MIB + 1, 25 * MIB + 5])
def test_the_checksum_is_as_specified_and_covers_every_block(rng, path, monkeypatch, size, threads):
    monkeypatch.setattr(checksums, "get_num_threads", lambda: threads)
    data = rng.integers(0, 256, size, np.uint8)
    pe.save(path, {"data": data})
    digests = [xxhash.xxh3_128_digest(data[at : at + MIB]) for at in range(0, size, MIB)]
    with open_tables(path) as file:
        assert file.contents.tensors["data"].checksum == xxhash.xxh3_128_hexdigest(
            b"".join(digests)
        )
    for mmap in False, True:
        assert np.array_equal(pe.load(path, mmap=mmap)["data"], data)
    for at in {0, size // 2, size - 1} if size else ():
        with open(path, "r+b") as file:
            for byte in data[at] ^ 1, data[at]:
                os.pwrite(file.fileno(), bytes([byte]), path.stat().st_size - size + at)
                for mmap in (False, True) if byte != data[at] else ():
                    with pytest.raises(ValueError, match="is damaged"):
                        pe.load(path, mmap=mmap)


def test_a_write_to_mapped_rows_reaches_nothing_else(path):
    before, table, twin = path.read_bytes(), *(pe.load(path, mmap=True)["rows"] for _ in "ab")
    with pytest.raises(ValueError, match="read-only"):
        table.packed[0] = 0
    scribble_on(table[1:])
    assert (path.read_bytes(), twin.dequantize()[1, 0]) == (before, 8)


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("has_pagemap", [False, True])
def test_copies_of_mapped_rows_have_what_was_written(path, monkeypatch, verify, has_pagemap):
    if not has_pagemap:
        monkeypatch.setattr(mapping, "_has_no_private_page", lambda data: False)
    table = pe.load(path, mmap=True, verify=verify)["rows"]
    with mapping.file_behind(table.packed[5:]) as (descriptor, offset):
        assert os.pread(descriptor, 32, offset) == ROWS[5].tobytes()
    scribble_on(table[9000:])
    pe.save(saved := path.with_name("saved"), {"rows": table})
    sent = pickle.loads(ForkingPickler.dumps(table))
    for copy in sent, pe.LiveTable(table), pe.load(saved)["rows"]:
        assert copy.dequantize()[8999:9001, 0].tolist() == [71_992, 0]


def test_no_file_is_behind_other_arrays(path):
    mapped, read = (pe.load(path, mmap=mmap)["rows"].packed for mmap in (True, False))
    for array in read, mapped.copy(), mapped[::2], mapped[:0]:
        with mapping.file_behind(array) as found:
            assert found is None
    pe.save(path, {"rows": ROWS})
    with mapping.file_behind(mapped) as found:
        assert found is None


@pytest.mark.parametrize("mmap", [False, True])
def test_a_pickle_holds_its_rows_and_no_path(path, mmap):
    stored = pickle.dumps(pe.TableBatch([pe.load(path, mmap=mmap)["rows"]]))
    path.unlink()
    assert str(path.parent).encode() not in stored
    assert pickle.loads(stored)([1, 2], [0, 2])[0, 0] == 24


def last_value_and_whether_mapped(table):
    return table.dequantize()[-1, 0], mapping.pages_of(table.packed) is not None


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_share_a_mapped_file(path, method):
    mapped, read = (pe.load(path, mmap=mmap)["rows"] for mmap in (True, False))
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        found = list(pool.map(last_value_and_whether_mapped, [mapped, mapped[1:3], read]))
        pe.save(path, {"rows": -ROWS})
        found.append(pool.submit(last_value_and_whether_mapped, mapped).result())
    assert found == [(79_992, True), (16, True), (79_992, False), (79_992, False)]


def test_a_table_on_its_way_to_a_worker_outlives_its_file_or_its_sender(path):
    code = f"""
        import pyembed as pe
        from multiprocessing.reduction import ForkingPickler
        print(ForkingPickler.dumps(pe.load({str(path)!r}, mmap=True)["rows"]).hex())
    """
    assert_array_equal(pickle.loads(bytes.fromhex(run_python(code).stdout)).dequantize(), ROWS)
    sent = ForkingPickler.dumps(pe.load(path, mmap=True)["rows"])
    pe.save(path, {"rows": -ROWS})
    assert len(sent) < 1000
    assert_array_equal(pickle.loads(sent).dequantize(), ROWS)


def test_a_file_system_that_maps_nothing(path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENODEV, "No such device")

    monkeypatch.setattr(mapping, "_mmap", refuse)
    for mmap in False, True:
        assert_array_equal(pe.load(path, mmap=mmap)["rows"].dequantize(), ROWS)


def flags_of(array):
    with open("/proc/self/smaps") as smaps:
        for line in smaps:
            first, *rest = line.split()
            if not first.endswith(":"):
                start, stop = (int(end, 16) for end in first.split("-"))
            elif first == "VmFlags:" and start <= array.ctypes.data + array.nbytes // 2 < stop:
                return rest


@on_linux
@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(("huge_pages", "flag"), [(True, "hg"), (False, "nh")])
def test_huge_pages_means_only_what_it_says(path, mmap, huge_pages, flag):
    if not os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        pytest.skip("this kernel has no huge pages")
    pe.save(path, {"w": np.ones((5, MIB // 4), "f4")})
    packed = pe.load(path, mmap=mmap, huge_pages=huge_pages)["w"].packed
    assert (flag in flags_of(packed), packed.flags.writeable) == (True, not mmap)


@on_linux
def test_a_file_larger_than_memory_is_refused_at_once_and_can_be_mapped(path):
    from pyembed._files.container import encode_header, lay_out
    from pyembed._files.format import ArrayEntry, Contents, describe

    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    entries = dict.fromkeys("abc", ArrayEntry("U8", (size,)))
    spans = lay_out({name: entry.tensor for name, entry in entries.items()})
    path.write_bytes(encode_header(describe(Contents({"a": "a"}, entries, {}), {}), spans))
    os.truncate(path, path.stat().st_size + 3 * size)  # a hole, which takes no room
    with pytest.raises(MemoryError, match="load it with mmap=True"):
        pe.load(path)
    assert pe.load(path, mmap=True, verify=False)["a"][-1] == 0
