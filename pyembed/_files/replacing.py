"""Writes a file that takes the place of another in one step, or leaves no trace."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

_DESCRIPTORS = "/proc/self/fd"
_UNSUPPORTED = (
    errno.EINVAL,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.EPERM,
    errno.EACCES,
)


@contextmanager
def _if_supported() -> Iterator[None]:
    """Network and FUSE file systems lack calls that a save can do without."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


@contextmanager
def saving_to(path: str) -> Iterator[None]:
    """An error names the caller's path, and not whatever we were writing for it."""
    try:
        yield
    except OSError as error:
        if not error.strerror:
            raise
        named = type(error)(f"cannot save {path}: {error.strerror}")
        named.errno = error.errno
        raise named from None


def _status_of(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None


def _target_of(path: str) -> str:
    if os.path.basename(path) in ("", ".", ".."):
        raise ValueError(f"path {path!r} names a folder, not a regular file; add a file's name")
    old = _status_of(path)
    if old and not stat.S_ISREG(old.st_mode):
        raise ValueError(f"path {path} is not a regular file")
    target = os.path.realpath(path)  # a link stays a link
    folder = os.path.dirname(target)
    if not os.path.isdir(folder):
        shown = folder if os.path.islink(path) else os.path.dirname(path)
        raise FileNotFoundError(errno.ENOENT, f"there is no folder {shown}")
    return target


def _open_unnamed(folder: str, mode: int) -> int | None:
    """Where the system has such files, not even SIGKILL leaves the draft behind."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_DESCRIPTORS):
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode)
    return None


def _inherit(draft: str, target: str) -> None:
    """The old file's owner, group, mode and extended attributes, as far as this process may."""
    if old := _status_of(target):
        for owner, group in (-1, old.st_gid), (old.st_uid, -1):
            with suppress(OSError):
                os.chown(draft, owner, group)
        with _if_supported():
            shutil.copystat(target, draft)
        with _if_supported():  # which copystat leaves out if it cannot set the times
            os.chmod(draft, stat.S_IMODE(old.st_mode))
        with _if_supported():
            os.utime(draft)


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


@contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """Refuses a bad path at once. Errors from the caller's block pass through as they are."""
    with ExitStack() as cleanup:
        with saving_to(path):
            target = _target_of(path)
            folder = os.path.dirname(target)
            try:
                folder_descriptor = os.open(folder, os.O_RDONLY)
            except PermissionError:
                cause = "its folder cannot be read, which is needed to make the file last"
                raise PermissionError(errno.EACCES, cause) from None
            cleanup.callback(os.close, folder_descriptor)
            draft = os.path.join(folder, f".pyembed-{os.urandom(8).hex()}.partial")
            cleanup.callback(_remove, draft)
            mode = 0o600 if os.path.exists(target) else 0o666  # the old file may be a secret
            unnamed = _open_unnamed(folder, mode)
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            descriptor = os.open(draft, flags, mode) if unnamed is None else unnamed
            file = cleanup.enter_context(closing_quietly(open(descriptor, "wb")))  # noqa: SIM115
        yield file
        with saving_to(path):
            file.flush()
            with _if_supported():
                os.fsync(descriptor)
            if unnamed is not None:  # only with a dir_fd does Python follow the link
                os.link(f"{_DESCRIPTORS}/{unnamed}", draft, dst_dir_fd=folder_descriptor)
            _inherit(draft, target)
            os.replace(draft, target)
            with _if_supported():
                os.fsync(folder_descriptor)


@contextmanager
def closing_quietly(file: BinaryIO) -> Iterator[BinaryIO]:
    """After a failed write, closing fails again, and that must not hide the first error."""
    try:
        yield file
    finally:
        with suppress(OSError):
            file.close()
