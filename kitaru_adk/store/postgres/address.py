"""A `postgresql://` URL, and the form of it that may be shown."""

import re
from dataclasses import dataclass, field
from typing import Any, Final
from urllib.parse import parse_qsl, quote, urlencode

import psycopg

from kitaru_adk.errors import KitaruUsageError

DEFAULT_SCHEMA: Final = "kitaru_adk"

_DEFAULTS: Final = {
    "application_name": "kitaru-adk",
    "connect_timeout": 5,
    # A server that vanishes without closing its connections is otherwise waited for for hours.
    "keepalives_idle": 10,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 15_000,
}
_FIXED: Final = {"client_encoding": "UTF8"}
_SHOWN_OPTIONS: Final[tuple[str, ...]] = ("host", "port", "user", "dbname", "sslmode", "schema")


@dataclass(frozen=True)
class Address:
    shown: str
    schema: str
    parameters: dict[str, Any] = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> "Address":
        base, _, query = url.partition("?")
        try:
            # A blank schema is most likely an unset variable, which must not mean the default one.
            options = dict(parse_qsl(query.replace("+", "%2B"), keep_blank_values=True))
            shown = urlencode({name: options[name] for name in _SHOWN_OPTIONS if name in options}, safe="/")
            schema = options.pop("schema", DEFAULT_SCHEMA)
            parameters = psycopg.conninfo.conninfo_to_dict(f"{base}?{urlencode(options, quote_via=quote)}")
            # An unescaped "@", "/" or "?" in a password leaves a part of it in the host, the port or the database.
            if "@" in query or base.count("@") > 1 or re.search("//.*/.*@", base):
                raise ValueError
            # Without its "@host" the password is taken for the port. A NUL would cut the URL short.
            if not re.fullmatch("[0-9,]*", str(parameters.get("port", ""))) or "\0" in url:
                raise ValueError
        except (psycopg.ProgrammingError, ValueError):  # its text may quote the password
            raise KitaruUsageError(
                "The store's URL cannot be read. Write it as postgresql://user:password@host:5432/database, "
                'with only libpq\'s options or "schema", and percent-encode any @ / ? or % in the password.'
            ) from None
        if not re.fullmatch("[a-z_][a-z0-9_]{0,62}", schema):
            raise KitaruUsageError(f"The store's schema must be lower-case letters, digits and _; got {schema!r}.")
        public = re.sub("(//[^:@]*):.*@", r"\1@", base)
        return cls(f"{public}?{shown}" if shown else public, schema, _DEFAULTS | parameters | _FIXED)

    def without_password(self, text: str) -> str:
        password = self.parameters.get("password")
        return text.replace(password, "***") if password else text
