"""Importing what only an extra installs."""

import contextlib
from collections.abc import Iterator

from kitaru_adk.errors import KitaruUsageError


@contextlib.contextmanager
def needed(extra: str, feature: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise KitaruUsageError(
            f"{feature} needs the `{extra}` extra, and {error.name} is missing. "
            f"Install kitaru-adk again as kitaru-adk[{extra}]; in a clone, pip install '.[{extra}]'."
        ) from None
