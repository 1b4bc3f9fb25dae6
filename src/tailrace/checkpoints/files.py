"""Reads a model's small files, as any editor may have saved them."""

import codecs
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tailrace.core.errors import StartupError

Shape = TypeVar("Shape")

REPAIR = "Restore the file or download the model again."


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
    except FileNotFoundError:
        raise StartupError(f"{path} is missing. {REPAIR}") from None
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"{path} cannot be read ({error}). {REPAIR}") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """A key whose value is null counts as absent."""
    if optional and not path.exists():
        return {}
    try:
        values = msgspec.json.decode(read_text(path), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise StartupError(f"{path} is not a JSON object ({error}). {REPAIR}") from None
    return {key: value for key, value in values.items() if value is not None}


def shaped(values: object, shape: type[Shape], path: Path) -> Shape:
    """Checks what was read from `path`. Numbers may be quoted."""
    try:
        return msgspec.convert(values, shape, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path}: {error}. {REPAIR}".replace("`", "")) from None
