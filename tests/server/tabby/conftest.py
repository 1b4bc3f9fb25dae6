import json

import numpy as np
import pytest
import safetensors.numpy

from tailrace.checkpoints.locate import locate
from tests.support.hub import hub
from tests.support.server import serving
from tests.support.tabby import KEY_FILE, fill

CONFIG = """\
network:
  api_servers: [OAI, Kobold]
logging:
  log_prompt: true
  log_generation_params: true
  log_requests: true
model:
  model_name: one
  threads: 1
  use_dummy_models: true
  template_vars_default: {mood: calm, tone: soft}
  template_vars_force: {place: here}
  use_as_default: [template_vars_default, template_vars_force]
draft_model:
  draft_model_dir: models/drafts
embeddings:
  embedding_model_dir: encoders
  embedding_model_name: mini
"""
PLAIN = (
    '{%- set stop_strings = ["never said"] -%}'
    "{{ mood }} {{ tone }} {{ place }}|{% for m in messages %}{{ m.content }}|{% endfor %}"
)


def save_adapter(folder, seed):
    """For the tiny model, as PEFT saves one."""
    folder.mkdir(parents=True)
    random, layer = np.random.default_rng(seed), "base_model.model.model.layers.0.self_attn.o_proj"
    shapes = {f"{layer}.lora_A.weight": (4, 64), f"{layer}.lora_B.weight": (64, 4)}
    tensors = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))


@pytest.fixture(scope="session")
def home(tmp_path_factory, tiny):
    files = {
        "config.yml": CONFIG,
        "api_tokens.yml": KEY_FILE,
        "models/one": tiny,
        "models/two": tiny,
        "models/drafts/small": tiny,
        "models/empty/readme.txt": "",
        "models/hollow": tiny,
        "encoders/mini": locate("sentence-transformers/all-MiniLM-L6-v2"),
        "encoders/wrong": tiny,
        "outside/model": tiny,
        "outside/preset.yml": "top_k: {override: 1}",
        "outside/template.jinja": "x",
        "templates/plain.jinja": PLAIN,
        "templates/broken.jinja": "\n{% if %}",
        "sampler_overrides/short.yml": "max_tokens:\n  override: 3\n  force: true",
        "sampler_overrides/broken.yml": "top_k:\n  override: [",
    }
    folder = fill(tmp_path_factory.mktemp("home"), files)
    (folder / "models/hollow/model.safetensors").unlink()
    for seed, name in enumerate(("red", "blue")):
        save_adapter(folder / "loras" / name, seed)
    return folder


@pytest.fixture(scope="session")
def tabby(home, tmp_path_factory):
    """Every test leaves it serving `one`."""
    files = {"config.json": b"{}", "notes.md": b"notes", "deep/weights.bin": b"12345"}
    with (
        hub(files, tmp_path_factory.mktemp("hub")) as environment,
        serving(None, cwd=home, env=environment) as server,
    ):
        yield server
