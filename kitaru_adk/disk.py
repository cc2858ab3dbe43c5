"""Getting a file's data past every cache."""

import errno
import fcntl
import os


def sync_file(descriptor: int) -> None:
    """Return once the file would survive a power cut. On macOS, `fsync` leaves it in the drive's own cache."""
    if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is None:
        os.fdatasync(descriptor)
        return
    try:
        fcntl.fcntl(descriptor, full_sync)
    except OSError as error:
        if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
            raise
        os.fsync(descriptor)  # the most that this file system offers
