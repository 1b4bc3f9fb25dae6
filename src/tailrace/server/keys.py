"""Who is asking."""

import hmac
from collections.abc import Iterable
from typing import NamedTuple

from starlette.datastructures import Headers

from tailrace.api.errors import Refusal


class Identity(NamedTuple):
    owner: str  # Safe to log, unlike the key.
    admin: bool


class Keys:
    def __init__(self, api_keys: Iterable[str] = (), admin_keys: Iterable[str] = ()) -> None:
        if isinstance(api_keys, str) or isinstance(admin_keys, str):
            raise TypeError("keys are given as a list of strings")
        self._known = [
            (key.strip().encode(), Identity(f"{kind}-{number}", kind == "admin"))
            for kind, keys in (("key", api_keys), ("admin", admin_keys))
            for number, key in enumerate(keys, 1)
        ]
        if not all(key for key, _ in self._known):
            raise ValueError("a key cannot be blank")

    def identify(self, headers: Headers) -> Identity:
        """Where there are no keys, everyone is the admin."""
        if not self._known:
            return Identity("", admin=True)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
        found = [
            identity
            for key, identity in self._known
            for text in offered
            if hmac.compare_digest(key, text.strip().encode("latin-1"))
        ]
        if not found:
            message = (
                "A valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            )
            raise Refusal(401, "invalid_api_key", message)
        return found[-1]
