"""Importing what only an extra installs."""

import contextlib
from collections.abc import Iterator

from kitaru_adk.errors import KitaruUsageError


@contextlib.contextmanager
def needed(extra: str, feature: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        # Never the bare name: this package is on no index, so that could fetch a stranger's.
        raise KitaruUsageError(
            f"{feature} needs the `{extra}` extra, and {error.name} is missing. "
            f"In a clone, run: pip install -e '.[{extra}]'. "
            f"Otherwise, with the git or wheel URL that you installed from: pip install 'kitaru-adk[{extra}] @ URL'"
        ) from None
