"""Which blobs a row needs, found without decoding it."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Final

# Inside a JSON string the quotes would be escaped, so users' text cannot pass for a reference.
_REFERENCE: Final = re.compile(rb'\["\$(?:ref|link)","([0-9a-f]{64})"\]')


def references_in(data: bytes) -> list[str]:
    """In order, and as often as they stand there."""
    return list(map(bytes.decode, _REFERENCE.findall(data)))


def addresses_in(data: bytes) -> set[str]:
    return set(map(bytes.decode, _REFERENCE.findall(data)))


def readdressed(data: bytes, moved: dict[str, str]) -> bytes:
    return _REFERENCE.sub(lambda found: found[0].replace(found[1], moved[found[1].decode()].encode()), data)


def blobs(addresses: Iterable[str], read: Callable[[str], bytes], seen: set[str]) -> Iterator[tuple[str, bytes]]:
    """These blobs and all that they name, but for those already `seen`, which it adds to."""
    waiting = list(addresses)
    while waiting:
        if (address := waiting.pop()) not in seen:
            seen.add(address)
            data = read(address)
            waiting += addresses_in(data)
            yield address, data
