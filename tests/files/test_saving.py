"""What a save keeps, and what it refuses."""

import errno
import os
import shutil
import stat
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
from helpers import IS_SANITIZED, W, run, run_python
from numpy.testing import assert_array_equal

import pyembed as pe
from pyembed._files.checksums import RunningChecksum

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs to act as other users")


@pytest.fixture
def path(tmp_path):
    pe.save(tmp_path / "t", {"a": W[:2], "b": W})
    return tmp_path / "t"


@pytest.fixture
def damaged(path):
    """In the last row of `b`."""
    path.write_bytes(path.read_bytes()[:-3] + b"\1" + path.read_bytes()[-2:])
    return path


@pytest.fixture
def open_folder():
    """Other users can reach it, unlike pytest's own."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


def save_as_a_user(path, groups=()):
    code = f"""
        import os, numpy as np
        from pyembed import save
        if os.geteuid() == 0:
            os.setgroups({list(groups)}), os.setgid(4000), os.setuid(4000)
        save({str(path)!r}, {{"w": np.ones((1, 1), "f4")}})
    """
    return run_python(code, check=False)


@needs_root
def test_the_owner_group_and_mode_are_kept(path):
    os.chown(path, 4001, 4002)
    path.chmod(0o2640)
    os.utime(path, (0, 0))
    pe.save(path, {"w": W})
    new = path.stat()
    assert (new.st_uid, new.st_gid, stat.S_IMODE(new.st_mode)) == (4001, 4002, 0o2640)
    assert new.st_mtime > 0


@needs_root
@pytest.mark.parametrize(("groups", "group"), [([4002], 4002), ([], 4000)])
def test_what_the_process_may_not_keep_does_not_stop_it(open_folder, groups, group):
    pe.save(path := open_folder / "t", {})
    os.chown(path, 4001, 4002)
    path.chmod(0o660)
    assert save_as_a_user(path, groups).stderr == ""
    new = path.stat()
    assert (new.st_uid, new.st_gid, stat.S_IMODE(new.st_mode)) == (4000, group, 0o660)


def test_extended_attributes_are_kept(path):
    try:
        os.setxattr(path, "user.team", b"ranking")
    except (AttributeError, OSError):
        pytest.skip("this file system has no extended attributes")
    pe.save(path, {})
    assert os.getxattr(path, "user.team") == b"ranking"


@pytest.mark.parametrize("mode", [0o555, 0o333], ids=["read-only", "write-only"])
def test_a_folder_that_cannot_be_used_is_refused_by_name(open_folder, mode):
    open_folder.chmod(mode)
    error = save_as_a_user(open_folder / "t").stderr.splitlines()[-1]
    open_folder.chmod(0o700)
    assert error.startswith(f"PermissionError: cannot save {open_folder}/t: ")
    assert not os.listdir(open_folder)


def failing_with(code):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS])
@pytest.mark.parametrize("call", ["fsync", "chmod", "chown", "utime"])
def test_a_file_system_may_lack_a_call(path, monkeypatch, call, code):
    path.chmod(0o644)
    monkeypatch.setattr(os, call, failing_with(code))
    pe.save(path, {"new": W})
    assert (list(pe.load(path)), os.listdir(path.parent)) == (["new"], ["t"])
    assert stat.S_IMODE(path.stat().st_mode) == (0o600 if call == "chmod" else 0o644)


def test_a_disk_that_fails_to_sync_keeps_the_old_file(path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing_with(errno.EIO))
    with pytest.raises(OSError, match="cannot save"):
        pe.save(path, {"new": W})
    assert list(pe.load(path)) == ["a", "b"]


def test_a_trailing_slash_or_a_loop_is_refused(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(ValueError, match="results/' names a folder"):
        pe.save(f"{tmp_path}/results/", {})
    with pytest.raises(OSError, match=r"cannot save .*loop: Too many levels"):
        pe.save(tmp_path / "loop", {})
    assert os.listdir(tmp_path) == ["loop"]


@pytest.mark.parametrize("mmap", [False, True])
def test_damage_is_refused_unless_verify_is_off(damaged, mmap):
    with pytest.raises(ValueError, match=r"t is damaged: the checksum is wrong for \['b'\]"):
        pe.load(damaged, mmap=mmap)
    assert list(pe.load(damaged, mmap=mmap, verify=False)) == ["a", "b"]


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        lambda table: table,
        lambda table: table.packed.view("f4")[1:, ::1],
        lambda table: pe.Table.from_packed(table.packed[::-1], "fp16"),
        pe.LiveTable,
    ],
    ids=["table", "matrix", "rewrapped", "live"],
)
def test_damaged_rows_never_get_a_fresh_checksum(damaged, mmap, view):
    tables = pe.load(damaged, mmap=mmap, verify=False)
    before = damaged.read_bytes()
    for dest in damaged, damaged.with_name("copy"):
        with pytest.raises(ValueError, match=r"'b' came from .*t, which is damaged"):
            pe.save(dest, {"renamed": view(tables["b"])})
    assert (os.listdir(damaged.parent), damaged.read_bytes()) == (["t"], before)
    pe.save(damaged, {"a": view(tables["a"])})
    assert list(pe.load(damaged)) == ["a"]


@pytest.mark.parametrize("mmap", [False, True])
def test_damage_is_found_after_the_file_is_gone(damaged, mmap):
    table = pe.load(damaged, mmap=mmap, verify=False)["b"]
    damaged.unlink()
    with pytest.raises(ValueError, match="damaged"):
        pe.save(damaged, {"b": table})


@pytest.mark.parametrize("verify", [False, True])
def test_a_table_in_memory_may_be_changed_and_saved(path, verify):
    table = pe.load(path, verify=verify)["b"]
    for value in 5, 6:
        table.packed.view("f4")[0] = value
        pe.save(path, {"b": table})
        assert pe.load(path)["b"].dequantize()[0, 0] == value


def test_rows_that_change_during_a_save_leave_a_file_that_opens(path, monkeypatch):
    matrix, update = W.copy(), RunningChecksum.update

    def update_and_train(checksum, piece):
        update(checksum, piece)
        matrix[:] += 1

    monkeypatch.setattr(RunningChecksum, "update", update_and_train)
    pe.save(path, {"w": matrix})
    assert_array_equal(pe.load(path)["w"].dequantize(), W)


def test_every_process_writes_the_same_bytes(tmp_path):
    code = """
        import os, numpy as np, pyembed as pe
        matrix = np.arange(35.0).reshape(5, 7)
        tables = {fmt: pe.quantize(matrix, fmt) for fmt in ["int4", "fp8", "int2", "int8"]}
        pe.save(os.environ["DEST"], tables, metadata=dict.fromkeys({"a", "b", "c", "d"}, ""))
    """
    for seed in "123":
        run_python(code, DEST=str(tmp_path / seed), PYTHONHASHSEED=seed)
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


def test_files_work_without_dev_or_proc(path):
    alone = "unshare", "--map-root-user", "--mount", "sh", "-c"
    hide = "mount -t tmpfs none /dev && mount -t tmpfs none /proc"
    if not shutil.which("unshare") or run(*alone, hide, check=False).returncode:
        pytest.skip("cannot make a mount namespace")
    if IS_SANITIZED:
        pytest.skip("AddressSanitizer itself needs /proc")
    code = f"import pyembed as pe; p = '{path}'; pe.save(p, pe.load(p)); print(*pe.load(p))"
    assert run(*alone, f'{hide} && exec "$0" -c "$1"', sys.executable, code).stdout == "a b\n"


def test_loading_while_the_file_is_replaced_gives_one_version(path):
    versions = [{"a": np.full((rows, 4), rows, "f4")} for rows in range(1, 60)]
    pe.save(path, versions[0])
    saver = threading.Thread(target=lambda: [pe.save(path, each) for each in versions])
    saver.start()
    while saver.is_alive():
        table = pe.load(path)["a"]
        assert_array_equal(table.dequantize(), len(table))
    assert len(pe.load(path)["a"]) == 59
