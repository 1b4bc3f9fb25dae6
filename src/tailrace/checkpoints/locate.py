"""From what the user typed to a folder or a GGUF file on this machine."""

import re
from collections.abc import Iterable
from pathlib import Path

from tailrace.checkpoints.architectures import read_spec
from tailrace.checkpoints.files import parts_of, read_json, shaped
from tailrace.checkpoints.gguf.header import is_gguf
from tailrace.core.errors import StartupError

_HUB_NAME = r"(?P<name>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w.-]*))?(:(?P<tag>[\w.-]+))?"
_EXL2_FILE = r"output(-\d+-of-\d+)?\.safetensors"
INDEX = "model.safetensors.index.json"
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
]
_OTHER_SMALL_FILES = [
    INDEX,
    "quantize_config.json",
    "quant_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
]


def weight_files(folder: Path, offered: Iterable[str] | None = None) -> list[Path]:
    """The files that should hold the weights, whether or not they exist."""
    names = (path.name for path in folder.iterdir()) if offered is None else offered
    found = sorted(name for name in names if re.fullmatch(r"[^./][^/]*\.safetensors", name))
    # Beside a quantised model there is often the index of the one that it was made from.
    own = [name for name in found if re.fullmatch(_EXL2_FILE, name)]
    own = own or [name for name in found if name == "model.safetensors"]
    if (folder / INDEX).exists() and not own:
        index = shaped(read_json(folder / INDEX).get("weight_map"), dict[str, str], folder / INDEX)
        return [folder / name for name in sorted({Path(name).name for name in index.values()})]
    found = own or found or ["model.safetensors"]
    return [folder / name for name in sorted({part for name in found for part in parts_of(name)})]


def locate(model: str) -> Path:
    """Returns what is on this machine as it is, and downloads a Hugging Face name if need be."""
    path = Path(model).expanduser().absolute()
    if model and path.is_dir():
        names = [each.name for each in path.iterdir()]
        if any(map(_is_model_gguf, names)) and not any(path.glob("*.safetensors")):
            return path / _choose_gguf(names, model, "")[0]
        return path
    if path.is_file():
        if not is_gguf(path):
            raise StartupError(
                f"{model} is not a GGUF file. Give one, or a folder with config.json and "
                "safetensors. Pickles are never read."
            )
        return path.with_name(parts_of(path.name)[0])
    found = re.fullmatch(_HUB_NAME, model)
    if not found or is_gguf(Path(found["name"])):
        raise StartupError(
            f"There is no folder or file {model!r}. Give a model's folder, a GGUF file, "
            "owner/name, owner/name@branch or owner/name:Q4_K_M."
        )
    name, revision, tag = found["name"], found["revision"] or "main", found["tag"]
    try:
        return _gguf_from_hub(name, revision, tag) if tag else _folder_from_hub(name, revision)
    except StartupError:
        raise
    except Exception as error:  # The hub's client raises errors of several libraries.
        raise StartupError(_explain(name, error)) from error


def name_of(model: str) -> str:
    path = Path(model)
    return (path.resolve() if path.is_dir() else path).name if path.exists() else model


def _is_model_gguf(name: str) -> bool:
    return is_gguf(Path(name)) and "mmproj" not in name.lower() and not name.startswith(".")


def _unsplit(name: str) -> str:
    return re.sub(r"-\d+-of-\d+(?=\.\w+$)", "", name)


def _choose_gguf(names: Iterable[str], where: str, tag: str) -> list[str]:
    """The files of the one model whose name ends in `tag`."""
    models = sorted({parts_of(name)[0] for name in names if _is_model_gguf(name)})
    # Some repositories hold one model both whole and split.
    models = [n for n in models if len(parts_of(n)) == 1 or _unsplit(n) not in models]
    ending = rf"(^|[-_./]){re.escape(tag.removesuffix('.gguf'))}(-\d+-of-\d+)?\.gguf$"
    chosen = [name for name in models if not tag or re.search(ending, name, re.IGNORECASE)]
    if not models:
        raise StartupError(f"{where} has no GGUF file. For a branch, write {where}@{tag}.")
    if len(chosen) != 1:
        raise StartupError(
            f"{where} has {len(chosen)} GGUF models{f' of the type {tag}' if tag else ''}. Name "
            f"one of these: {', '.join((chosen or models)[:40])}."
        )
    return parts_of(chosen[0])


def _cached(name: str, revision: str) -> Path | None:
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE) / "--".join(["models", *name.split("/")])
    branch = repository / "refs" / revision
    commit = branch.read_text().strip() if branch.is_file() else revision
    return folder if (folder := repository / "snapshots" / commit).is_dir() else None


def _gguf_from_hub(name: str, revision: str, tag: str) -> Path:
    if folder := _cached(name, revision):
        held = [str(path.relative_to(folder)) for path in folder.rglob("*")]
        try:
            parts = [folder / part for part in _choose_gguf(held, name, tag)]
        except StartupError:
            parts = []
        if parts and all(part.exists() for part in parts):
            return parts[0]
    from huggingface_hub import hf_hub_download, list_repo_files

    files = _choose_gguf(list_repo_files(name, revision=revision), name, tag)
    first, *_ = (hf_hub_download(name, file, revision=revision) for file in files)
    return Path(first)


def _folder_from_hub(name: str, revision: str) -> Path:
    folder = _cached(name, revision)
    if folder and (folder / "config.json").exists():
        needed = [folder / "tokenizer.json", *weight_files(folder)]
        if all(path.exists() for path in needed):
            return folder
    # File by file: the bars of `snapshot_download` leave the cursor among them.
    from huggingface_hub import hf_hub_download, list_repo_files

    folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
    read_spec(folder)  # Refuse an unsupported model before fetching gigabytes of it.
    offered = set(list_repo_files(name, revision=revision))
    if "tokenizer.json" not in offered or not any(f.endswith(".safetensors") for f in offered):
        raise StartupError(f"{name} lacks safetensors or a tokenizer.json. {_other_forms(name)}.")

    def fetch(files: list[str]) -> None:
        for file in files:
            if file in offered:
                hf_hub_download(name, file, revision=revision)

    fetch(SMALL_FILES + _OTHER_SMALL_FILES)
    fetch([path.name for path in weight_files(folder, offered)])
    return folder


def _other_forms(name: str) -> str:
    return f"For GGUF, add a type, as in {name}:Q4_K_M; for a branch, as in {name}@4.0bpw"


def _explain(name: str, error: BaseException) -> str:
    from huggingface_hub import errors

    cause = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
    if isinstance(cause, errors.GatedRepoError):
        return (
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run "
            "`hf auth login` or set HF_TOKEN."
        )
    if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
        return (
            f"{name} is neither a folder nor a Hugging Face model with a config.json that you may "
            f"read. Check the spelling. {_other_forms(name)}; for a private model, set HF_TOKEN."
        )
    detail = str(error).strip().partition("\n")[0]
    return f"{name} could not be downloaded ({detail}). Check the connection and the disk space."
