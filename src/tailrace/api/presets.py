"""TabbyAPI's sampler overrides: a server's own defaults, and settings that no client can change."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tailrace.api.body import SETTING_OF, WIRE_SETTINGS, convert, parse
from tailrace.core.errors import InvalidRequest
from tailrace.core.fields import suggestion, validated
from tailrace.core.settings import Settings


class Override(msgspec.Struct, forbid_unknown_fields=True):
    override: Any = None
    force: bool = False
    additive: bool = False


class _NoFields(msgspec.Struct):
    pass


class Preset:
    def __init__(self, name: str | None, entries: Mapping[str, Any]) -> None:
        """Raises InvalidRequest, whose field starts with the entry's name."""
        self.name = name
        self.overrides: dict[str, Override] = {}
        self.notes: list[str] = []
        self._rules: dict[str, Override] = {}
        # A setting's own name goes last, and so outranks its other names.
        for field in sorted(entries, key=lambda field: field in WIRE_SETTINGS):
            self._add(field, entries[field])
        if weak := [f for f, each in self.overrides.items() if each.force and not each.override]:
            self.notes.append(
                f"{', '.join(weak)}: as in TabbyAPI, a forced 0, false or blank is only a default."
            )

    def apply(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        result = dict(settings)
        for name, rule in self._rules.items():
            given = result.get(name)
            if given is None or rule.force:
                result[name] = rule.override
            elif rule.additive and isinstance(given, list) and isinstance(rule.override, list):
                result[name] = rule.override + given
        return result

    def _add(self, field: str, given: object) -> None:
        if isinstance(given, dict):
            given = {str(key).lower(): value for key, value in given.items() if value is not None}
        entry: Override = convert({} if given is None else given, Override, field, strict=False)
        if entry.override is None:
            return
        name = SETTING_OF.get(field)
        if name is None or name == "n":  # A client must get as many choices as it expects.
            if entry.override:
                self.notes.append(f"{field[:64]!r} is ignored.{suggestion(field, WIRE_SETTINGS)}")
            return
        value = entry.override
        if isinstance(value, str) and isinstance(WIRE_SETTINGS[name].default, int | float):
            value = convert(value, type(WIRE_SETTINGS[name].default), field, strict=False)
        _, settings = parse({field: value}, _NoFields, {})
        try:
            validated(Settings, settings)
        except InvalidRequest as error:
            raise InvalidRequest(error.reason, field) from None
        self.overrides[field] = msgspec.structs.replace(entry, override=value)
        if settings.get("max_tokens") != 0:
            for name, each in settings.items():
                self._rules[name] = Override(each, entry.force and bool(value), entry.additive)
