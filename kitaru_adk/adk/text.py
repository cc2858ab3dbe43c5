"""The words of an agent's output."""

from collections.abc import Mapping
from typing import Any, Final

from google.genai import types

from kitaru_adk.errors import KitaruUsageError

_PART_FIELDS: Final = {name for own, field in types.Part.model_fields.items() for name in (own, field.alias)}


def final_output_preview(final_output: Any, *, max_chars: int = 500) -> str:
    """The text of a final output, without the model's thoughts, in at most `max_chars` characters."""
    if type(max_chars) is not int or max_chars < 1:
        raise KitaruUsageError(f"max_chars must be 1 or more; got {max_chars!r}.")
    text = text_of(final_output, " ")
    return text if len(text) <= max_chars else text[: max_chars - 1] + "…"


def text_of(value: Any, separator: str = "") -> str:
    """Of a `Content`, its parts or their dumps, or of whatever a stand-in runner gave."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, list | tuple):
        return separator.join(filter(None, (text_of(item, separator) for item in value)))
    fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    if fields.get("thought"):
        return ""
    for name in ("text", "parts", "content"):
        if fields.get(name) is not None:
            return text_of(fields[name], separator)
    is_wordless = isinstance(value, types.Part | types.Content) or (fields and fields.keys() <= _PART_FIELDS)
    return "" if is_wordless else str(value)
