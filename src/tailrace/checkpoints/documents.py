"""A model's small files by name, whether it is a folder or a GGUF file that stands for one."""

from pathlib import Path
from typing import Any

import msgspec

from tailrace.checkpoints.files import read_json, read_text
from tailrace.checkpoints.gguf.config import config_of
from tailrace.checkpoints.gguf.header import is_gguf, read_gguf
from tailrace.checkpoints.gguf.tokenizer import (
    generation_config_of,
    tokenizer_config_of,
    tokenizer_of,
)

_FROM_GGUF = {
    "config.json": config_of,
    "generation_config.json": generation_config_of,
    "tokenizer_config.json": tokenizer_config_of,
}


def document_path(location: Path, name: str) -> Path:
    """What to blame in an error."""
    return location if is_gguf(location) else location / name


def read_document(
    location: Path, name: str, *, optional: bool = False, keep_null: bool = False
) -> dict[str, Any]:
    if not is_gguf(location):
        return read_json(location / name, optional=optional, keep_null=keep_null)
    values = _FROM_GGUF[name](read_gguf(location)) if name in _FROM_GGUF else {}
    return {key: value for key, value in values.items() if value is not None}


def read_tokenizer(location: Path) -> str:
    """The text of tokenizer.json."""
    if is_gguf(location):
        return msgspec.json.encode(tokenizer_of(read_gguf(location))).decode()
    return read_text(location / "tokenizer.json")
