"""Reading and writing the files that a user names."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from kitaru_adk.disk import sync_file
from kitaru_adk.errors import KitaruUsageError


def has_data(path: Path) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0


def reading(path: Path, what: str) -> BinaryIO:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise KitaruUsageError(f"The {what} {path} is not an ordinary file. Check the path.")
        return path.open("rb")
    except OSError as error:
        raise KitaruUsageError(f"The {what} {path} cannot be read ({error.strerror}). Check the path.") from None


@contextlib.contextmanager
def replacing(path: Path, *, mode: int = 0o666) -> Iterator[BinaryIO]:
    """The file appears whole, or stays as it was."""
    target = Path(os.path.realpath(path))
    if os.path.exists(target) and not os.path.isfile(target):
        raise KitaruUsageError(f"{path} cannot be written: it is not an ordinary file. Give a file's path.")
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            sync_file(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise KitaruUsageError(f"{path} cannot be written ({error.strerror}). Choose another path.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
