"""Tokens and what they cost. Every total that a page, a command or a diff shows is computed by `Meter`.

A *count* is one model call's tokens as they are stored: `model_name`, the `TOKEN_COUNTS` and, if the runner had a
`cost_calculator`, its `cost_usd`. Any other count is priced when it is read, so recording a call pays nothing for it.
"""

import collections
import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Final

from kitaru_adk.store import Store, children
from kitaru_adk.store.records import CheckpointRecord

TOKEN_COUNTS: Final = ("input_tokens", "output_tokens", "total_tokens", "cached_input_tokens", "reasoning_tokens")
_RESOURCE_PATHS: Final = ("models", "projects", "publishers")
"""How Google's long names for a model begin. Any other prefix names a provider, as in LiteLLM's "openai/gpt-4o"."""


@dataclass(frozen=True)
class Usage:
    """The tokens of one or more model calls, as the provider counted them."""

    __unkeyed_fields__ = frozenset({"cost_usd"})  # a checkpoint that is given it must outlast a change of prices

    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    cached_input_tokens: int = 0
    reasoning_tokens: int = 0
    cost_usd: float | None = None
    """From the runner's `cost_calculator`, else from list prices. None if any of the tokens have no price."""

    @classmethod
    def total(cls, parts: Iterable["Usage"]) -> "Usage":
        """The sum. It has no cost if a part with tokens has none, since the rest would pass for the whole."""
        listed = list(parts)
        costs = [part.cost_usd for part in listed if part.total_tokens or part.cost_usd is not None]
        cost = sum(filter(None, costs), 0.0) if costs and None not in costs else None
        return cls(**{name: sum(getattr(part, name) for part in listed) for name in TOKEN_COUNTS}, cost_usd=cost)


def priced(count: Mapping[str, Any], at: float | None = None) -> Usage:
    """One model call's count with its cost. `at` is when the call was made, since prices change."""
    tokens = {name: count.get(name) or 0 for name in TOKEN_COUNTS}
    cost = count["cost_usd"] if "cost_usd" in count else _list_price(count.get("model_name"), Usage(**tokens), at)
    return Usage(**tokens, cost_usd=cost)


def _list_price(model_name: str | None, usage: Usage, at: float | None) -> float | None:
    """By the table that genai-prices ships with. Nothing is fetched."""
    if not model_name or not usage.total_tokens or (listing := _listing(model_name)) is None:
        return None
    import genai_prices

    # Gemini counts thoughts, and its built-in tools' prompts, beside the other tokens. LiteLLM counts them within.
    are_thoughts_apart = usage.total_tokens >= usage.input_tokens + usage.output_tokens + usage.reasoning_tokens
    written = usage.output_tokens + (usage.reasoning_tokens if are_thoughts_apart else 0)
    read = max(usage.input_tokens, usage.total_tokens - written)
    try:
        tokens = genai_prices.Usage(
            input_tokens=read, output_tokens=written, cache_read_tokens=min(usage.cached_input_tokens, read)
        )
        when = None if at is None else datetime.fromtimestamp(at, UTC)
        price = genai_prices.calc_price(tokens, listing[1], provider_id=listing[0], genai_request_timestamp=when)
    except (ValueError, OverflowError):  # counts or a time that make no sense
        return None
    return float(price.total_price) or None  # some models are listed without any price


@functools.lru_cache(maxsize=1024)
def _listing(model_name: str) -> tuple[str | None, str] | None:
    """The provider and the name under which the table has this model, if it does."""
    import genai_prices  # its table takes a moment to load, so only a program that asks for a price does that

    prefix, _, rest = model_name.partition("/")
    provider, name = (prefix, rest) if rest and prefix not in _RESOURCE_PATHS else (None, model_name.split("/")[-1])
    try:
        genai_prices.calc_price(genai_prices.Usage(), name, provider_id=provider)
    except LookupError:
        return None
    return provider, name


class Meter:
    """The usage of one execution's checkpoints, in which each model call counts once."""

    def __init__(self, store: Store, records: Iterable[CheckpointRecord]) -> None:
        self._store = store
        self._records = list(records)
        self._children: dict[str | None, list[CheckpointRecord]] = collections.defaultdict(list)
        for record in self._records:
            self._children[record.parent].append(record)
        self._known: dict[str, Usage] = {}
        self._descendants: list[Meter] = []

    @classmethod
    def of_family(cls, store: Store, exec_id: str, records: Iterable[CheckpointRecord]) -> "Meter":
        """One whose `total` also counts the descendants of the execution that has these checkpoints."""
        meter = cls(store, records)
        if any(record.kind == "flow" for record in meter._records):
            meter._descendants = [cls(store, calls) for calls in children.metered_calls(store.database, exec_id)]
        return meter

    def metered(self) -> list[tuple[CheckpointRecord, Usage]]:
        """Each checkpoint that has tokens of its own, with those."""
        meters = (self, *self._descendants)
        return [(record, meter._own(record)) for meter in meters for record in meter._records if record.usage]

    def total(self, *, reused: bool | None = None) -> Usage:
        """Of all the model calls, or only of those that were, or were not, reused from another execution."""
        metered = self.metered()
        chosen = [usage for record, usage in metered if reused in (None, bool(record.reused))]
        if not chosen and any(usage.cost_usd is not None for _, usage in metered):
            return Usage(cost_usd=0.0)
        return Usage.total(chosen)

    def of(self, record: CheckpointRecord, *, reused: bool | None = None) -> Usage | None:
        """Like `total`, of a checkpoint and all that is nested in it. None if no such call has reported its tokens."""
        nested = (record, *self._inside(record))
        parts = [self._own(each) for each in nested if each.usage and reused in (None, bool(each.reused))]
        return Usage.total(parts) if parts else None

    def _inside(self, record: CheckpointRecord) -> Iterator[CheckpointRecord]:
        for child in self._children.get(record.slot, ()):
            yield child
            yield from self._inside(child)

    def _own(self, record: CheckpointRecord) -> Usage:
        if record.slot not in self._known:
            self._known[record.slot] = Usage.total(priced(count, record.started_at) for count in self._counts(record))
        return self._known[record.slot]

    def _counts(self, record: CheckpointRecord) -> list[dict[str, Any]]:
        """A model call's own count, or those of a turn's model calls that have no checkpoint."""
        stored = self._store.load(record.usage)
        if record.kind == "model":
            return [stored]
        if "unrecorded" in stored:
            return list(stored["unrecorded"])
        # Format 1 keeps one sum for a turn, with the model checkpoints in it. Prices go by the call, so it has none.
        inner = [self._store.load(each.usage) for each in self._inside(record) if each.kind == "model" and each.usage]
        rest = {name: max(stored[name] - sum(count[name] for count in inner), 0) for name in TOKEN_COUNTS}
        return [rest | {"cost_usd": stored.get("cost_usd")}]


def usage_in_words(usage: Usage) -> str:
    """Such as "1,250 tokens (1,000 in, 200 out, 50 reasoning), $0.0009"."""
    counts = {"in": usage.input_tokens, "out": usage.output_tokens}
    counts |= {"cached": usage.cached_input_tokens} if usage.cached_input_tokens else {}
    counts |= {"reasoning": usage.reasoning_tokens} if usage.reasoning_tokens else {}
    tokens = f"{usage.total_tokens:,} tokens ({', '.join(f'{count:,} {word}' for word, count in counts.items())})"
    return tokens if usage.cost_usd is None else f"{tokens}, {dollars(usage.cost_usd)}"


def dollars(cost: float) -> str:
    """With enough places that a small cost does not read as none."""
    return f"${cost:,.2f}" if cost >= 1 else f"${cost:.4f}" if cost >= 0.0001 or not cost else "under $0.0001"
