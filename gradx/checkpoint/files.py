"""Writing and locking files, on file systems that lose power, fill up, or have no locks."""

import contextlib
import errno
import os
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

Value = TypeVar("Value")
LOCK, OWNER = ".gradx.lock", ".gradx.owner"
_NO_LOCKS = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP}
_WAITS = [0.001 * 2**attempt for attempt in range(13)]  # Eight seconds in all.


class InUse(Exception):
    """Another run holds the folder. The message says what to do."""


@contextlib.contextmanager
def writing(path: Path, private: bool, offset: int = 0) -> Iterator[IO[bytes]]:
    """A stream that replaces the file from `offset` on. What it gets is on the disk when the block ends."""
    if not offset:
        path.unlink(missing_ok=True)  # A leftover would keep its permissions.

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags, 0o600 if private else 0o666)

    try:
        with open(path, "r+b" if offset else "wb", opener=opener) as stream:
            stream.seek(offset)
            yield stream
            stream.truncate()
            stream.flush()
            os.fsync(stream.fileno())
    except BaseException:
        if not offset:
            path.unlink(missing_ok=True)  # On a full disk, it would block the next attempt too.
        raise


def sync_names(folder: Path) -> None:
    """Makes the names in a folder outlast a power cut. Windows and some network mounts cannot, and need not."""
    with contextlib.suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def checksum(*arrays: np.ndarray) -> int:
    """The CRC-32 of their bytes."""
    total = 0
    for array in arrays:
        total = zlib.crc32(np.ravel(array).view(np.uint8).data, total)
    return total


def patiently(action: Callable[[], Value]) -> Value:
    """Windows can neither replace a file that is open nor open one that is being replaced, so this tries again."""
    for seconds in _WAITS:
        try:
            return action()
        except PermissionError:
            time.sleep(seconds)
    return action()


def lock(folder: Path) -> Any:
    """A context manager that holds the folder's lock, which is taken already."""
    import filelock

    try:
        return filelock.FileLock(folder / LOCK, fallback_to_soft=False).acquire(blocking=False)
    except filelock.Timeout:
        raise InUse("is in use by another run") from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    try:
        # This file names its process, and is taken over if that has died on the same machine.
        return filelock.SoftFileLock(folder / OWNER).acquire(timeout=0.2)
    except filelock.Timeout:
        raise InUse(
            "is in use by another run, or was when that was killed on another machine. This file system has no "
            f"locks to tell which. If no run is using it, delete {str(folder / OWNER)!r}"
        ) from None
