"""A long list of rows, a page at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, Generic, TypeVar

ROWS_ON_A_PAGE: Final = 200

T = TypeVar("T")


@dataclass(frozen=True)
class Page(Generic[T]):
    rows: Sequence[T]
    number: int
    count: int


def page_of(rows: Sequence[T], number: int | None, *, holding: int) -> Page[T]:
    """The page of this number, else the one with the row at the index `holding`."""
    count = max(math.ceil(len(rows) / ROWS_ON_A_PAGE), 1)
    number = min(number or 1 + holding // ROWS_ON_A_PAGE, count)
    return Page(rows[(number - 1) * ROWS_ON_A_PAGE : number * ROWS_ON_A_PAGE], number, count)
