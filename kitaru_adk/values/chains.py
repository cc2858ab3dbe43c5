"""Histories as hash chains: each item is stored with a link to all that came before, so a prefix is stored once."""

import hashlib
from collections.abc import Callable
from typing import Any

from kitaru_adk.values.markers import Link, Packed


def extend_chain(head: Link | None, item: Packed, blobs: dict[str, bytes]) -> Link:
    """Add an item to a chain. The blobs that must be stored for it go into `blobs`."""
    previous = f'["$link","{head.address}"]' if head else "null"
    node = f'{{"previous":{previous},"item":{item.text}}}'.encode()
    address = hashlib.sha256(node).hexdigest()
    blobs.update(item.blobs)
    blobs[address] = node
    return Link(address)


def read_chain(head: Link | None, follow: Callable[[Link], Any]) -> list[Any]:
    """A chain's items, oldest first."""
    items = []
    while head is not None:
        node = follow(head)
        items.append(node["item"])
        head = node["previous"]
    return items[::-1]
