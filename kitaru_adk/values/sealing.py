"""Which parts of a value are secret, and their encryption.

Secrets are recognised by name and shape wherever they stand, so one is sealed alike in a flow's arguments,
an event, a tool's state change and a result. Each becomes one of the `known_secrets` as it is recognised.
"""

import base64
import functools
import hashlib
import hmac
from collections.abc import Callable, Mapping, Set
from typing import Any

from kitaru_adk import settings
from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.values import known_secrets
from kitaru_adk.values.known_secrets import HIDDEN as HIDDEN
from kitaru_adk.values.markers import Digest, Packed, Private, Secret, Withheld

TEMP_PREFIX = "temp:"
"""ADK stores no state under such a key, so people keep tokens there."""

_MARKED = (Digest, Packed, Secret)
_CREDENTIAL_HOLDERS = frozenset(
    {"exchangedAuthCredential", "exchanged_auth_credential", "rawAuthCredential", "raw_auth_credential"}
)
_CREDENTIAL_FIELDS = frozenset({"api_key", "apiKey", "http", "oauth2", "service_account", "serviceAccount"})
_CREDENTIAL_MARKS = frozenset({"auth_type", "authType"})
_CREDENTIAL_REQUEST = "adk_request_credential"


def telltale_names() -> frozenset[str]:
    """A mapping that has none of these keys holds no secret of its own."""
    return _telltales(settings.secret_state_keys())


@functools.lru_cache(maxsize=1)
def _telltales(configured: frozenset[str]) -> frozenset[str]:
    return _CREDENTIAL_HOLDERS | _CREDENTIAL_MARKS | {"response", "http_options"} | configured


def secret_names(mapping: Mapping[Any, Any]) -> Set[str]:
    names = _CREDENTIAL_HOLDERS | settings.secret_state_keys() | {"http_options"}
    if not _CREDENTIAL_MARKS.isdisjoint(mapping):
        names |= _CREDENTIAL_FIELDS
    name = mapping.get("name")
    if isinstance(name, str) and name == _CREDENTIAL_REQUEST:
        names |= {"response"}
    return names


def with_secrets_marked(values: Mapping[Any, Any]) -> dict[Any, Any]:
    if not values or telltale_names().isdisjoint(values) or (names := secret_names(values)).isdisjoint(values):
        return dict(values)
    marked = dict(values)
    for name, value in values.items():
        if name in names and value is not None and type(value) not in _MARKED:
            is_named_alone = name in settings.secret_state_keys() or isinstance(value, str)
            known_secrets.note_declared(value, whole=is_named_alone)
            marked[name] = Secret(value)
    return marked


def with_temp_state_marked(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """The mapping with each value under a `temp:` key made `Private`."""
    marked = dict(values)
    for name, value in values.items():
        is_temporary = isinstance(name, str) and name.startswith(TEMP_PREFIX)
        if is_temporary and type(value) not in (*_MARKED, Private, Withheld, bool, type(None)):
            known_secrets.note_tokens(value)
            marked[name] = Private(value)
    return marked


def stand_in(name: str) -> Any:
    """What an export holds for the secret of this name. Where ADK reads a credential, it must pass for one."""
    return {"authType": "apiKey", "apiKey": HIDDEN} if name in _CREDENTIAL_HOLDERS else HIDDEN


class LostKey(KitaruBackendError):
    """The store has sealed with a key that this process does not have."""


class Sealer:
    """AES-SIV under the store's key. It is deterministic, so a value that holds a secret is still stored once."""

    def __init__(
        self, stored_key: Callable[[bool], bytes], note_use: Callable[[bytes], None] = lambda key: None
    ) -> None:
        """`stored_key(create)` gives the key to use when none is configured. `note_use` is told each key that seals."""
        self._stored_key = stored_key
        self._note_use = note_use

    def has_key(self) -> bool:
        """Whether anything can be sealed. A PostgreSQL store has no key unless one is configured."""
        try:
            self._key(create=True)
        except LostKey:  # or its loss would leave secrets in the open
            raise
        except KitaruBackendError:
            return False
        return True

    def seal(self, data: bytes) -> str:
        return base64.b64encode(self._cipher(create=True).encrypt(data, None)).decode()

    def unseal(self, text: str) -> bytes:
        from cryptography.exceptions import InvalidTag

        try:
            return bytes(self._cipher(create=False).decrypt(base64.b64decode(text), None))
        except InvalidTag:
            raise KitaruBackendError(
                "A secret in the store was sealed with another key. Supply that key with "
                "configure(encryption_key=...) or $KITARU_ADK_KEY, or put the store's key file back."
            ) from None

    def derived_key(self, purpose: str, *, create: bool) -> bytes:
        """32 bytes that only the holder of the store's key can compute, and that tell nothing of it."""
        return hmac.digest(self._key(create=create), purpose.encode(), "sha256")

    def _cipher(self, *, create: bool) -> Any:
        from cryptography.hazmat.primitives.ciphers.aead import AESSIV

        return AESSIV(hashlib.sha512(self._key(create=create)).digest())

    def _key(self, *, create: bool) -> bytes:
        key = settings.encryption_key() or self._stored_key(create)
        key = (key.encode() if isinstance(key, str) else key).strip()
        if create:
            self._note_use(key)
        return key
