"""From what the user typed to a folder on this machine."""

import re
from pathlib import Path

from tailrace.checkpoints.files import read_json, shaped
from tailrace.checkpoints.spec import read_spec
from tailrace.core.errors import StartupError

INDEX = "model.safetensors.index.json"
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights, whether or not they exist."""
    if not (folder / INDEX).exists():
        single = folder / "model.safetensors"
        found = sorted(folder.glob("*.safetensors"))
        return found if found and single not in found else [single]
    shards = shaped(read_json(folder / INDEX).get("weight_map"), dict[str, str], folder / INDEX)
    return [folder / name for name in sorted({Path(name).name for name in shards.values()})]


def locate(model: str) -> Path:
    """Returns a folder as it is, and downloads a Hugging Face name unless it is cached."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        return path.absolute()
    if path.is_file():
        raise StartupError(f"{model} is a file. Give the folder with config.json and safetensors.")
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model):
        raise StartupError(f"There is no folder {model!r}. Give a model's folder, or owner/name.")
    return _from_hub(model)


def _from_hub(name: str) -> Path:
    from huggingface_hub import try_to_load_from_cache

    try:
        if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
            folder = Path(config).parent
            if all(path.exists() for path in [folder / "tokenizer.json", *weight_files(folder)]):
                return folder
        return _download(name)
    except StartupError:
        raise
    except Exception as error:  # The hub's client raises errors of several libraries.
        raise StartupError(_explain(name, error)) from error


def _download(name: str) -> Path:
    # File by file: the bars of `snapshot_download` leave the cursor among them.
    from huggingface_hub import hf_hub_download, list_repo_files

    folder = Path(hf_hub_download(name, "config.json")).parent
    read_spec(folder)  # Refuse an unsupported model before fetching gigabytes of it.
    offered = set(list_repo_files(name))

    def fetch(files: list[str]) -> None:
        for file in files:
            if file in offered:
                hf_hub_download(name, file)

    fetch([*SMALL_FILES, INDEX])
    fetch([path.name for path in weight_files(folder)])
    return folder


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
            "read. Check the spelling; for a private model, set HF_TOKEN."
        )
    detail = str(error).strip().partition("\n")[0]
    return f"{name} could not be downloaded ({detail}). Check the connection and the disk space."
