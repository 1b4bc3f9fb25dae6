"""How a sentence-transformers model turns a text's states into one vector."""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from tailrace.checkpoints.config import tidied, unsupported
from tailrace.checkpoints.files import REPAIR, read_json, read_text, shaped
from tailrace.core.errors import StartupError

Mode = Literal["mean", "cls", "max"]
_FLAGS = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}


class Pooling(NamedTuple):
    mode: Mode
    normalise: bool
    most_tokens: int
    lower_case: bool


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class _Reading(msgspec.Struct):
    max_seq_length: Annotated[int, msgspec.Meta(ge=3)] | None = None
    do_lower_case: bool = False


class _Tokenizer(msgspec.Struct):
    model_max_length: Annotated[float, msgspec.Meta(ge=3)] = 1e9


def read_pooling(folder: Path) -> Pooling:
    """A bare encoder is given the mean, as sentence-transformers gives it."""
    path = folder / "modules.json"
    try:
        listed = msgspec.json.decode(read_text(path)) if path.exists() else []
    except msgspec.DecodeError as error:
        raise StartupError(f"{path} is not JSON ({error}). {REPAIR}") from None
    modules = {each.type.rpartition(".")[2]: each for each in shaped(listed, list[_Module], path)}
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise unsupported(path, f"a {min(others)} module")
    mode: Mode = "mean"
    if "Pooling" in modules:
        mode = _mode(folder / Path(modules["Pooling"].path).name / "config.json")

    path = folder / "sentence_bert_config.json"
    reading = shaped(tidied(read_json(path, optional=True)), _Reading, path)
    path = folder / "tokenizer_config.json"
    longest = shaped(tidied(read_json(path, optional=True)), _Tokenizer, path).model_max_length
    most = reading.max_seq_length or int(min(longest, 1e9))
    return Pooling(mode, "Normalize" in modules, most, reading.do_lower_case)


def _mode(path: Path) -> Mode:
    config = tidied(read_json(path))
    flags = [key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_")]
    named = [_FLAGS.get(flag, flag) for flag in flags if config[f"pooling_mode_{flag}"]]
    match config.get("pooling_mode", named):
        case ("mean" | "cls" | "max") as mode:
            pass
        case [("mean" | "cls" | "max") as mode]:
            pass
        case other:
            raise unsupported(path, f"the pooling {other!r}")
    found: Mode = mode
    return found
