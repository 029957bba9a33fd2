"""One run at a time in a folder."""

import errno
from contextlib import AbstractContextManager
from pathlib import Path

from salcheck.errors import SalcheckError

LOCK = ".salcheck.lock"
BUSY = ".salcheck.busy"
# How Lustre, NFS and SMB say that they were mounted without locks.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)


class FolderInUse(SalcheckError):
    """Another run holds the folder."""


def locked(folder: Path) -> AbstractContextManager[object]:
    """The system frees its lock however the process ends. A mere file can outlive a killed run."""
    from filelock import FileLock, SoftFileLock, Timeout

    try:
        return FileLock(folder / LOCK, fallback_to_soft=False).acquire(timeout=0)
    except Timeout:
        raise FolderInUse(
            f"another run is already writing to {folder}. Wait for it to end."
        ) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    try:
        # Not at once: the first try only clears the file of a dead process on this machine.
        return SoftFileLock(folder / BUSY).acquire(timeout=0.5)
    except Timeout:
        raise FolderInUse(
            f"another run is writing to {folder}, or was killed there: this file system has no"
            f" locks, which would tell. If no run is going, delete {folder / BUSY} and run again."
            " Saved work is kept."
        ) from None
