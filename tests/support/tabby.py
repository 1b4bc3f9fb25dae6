"""Folders as TabbyAPI's users have them."""

import json

API, OTHER, ADMIN = "api-0123456789", "other-0123456789", "admin-0123456789"
AS_API, AS_OTHER, AS_ADMIN = {"x-api-key": API}, {"x-api-key": OTHER}, {"x-admin-key": ADMIN}

JANUARY_2025 = """\
network:
  host: 127.0.0.1
  port: 5000
  disable_auth: false
  disable_fetch_requests: false
  send_tracebacks: false
  api_servers: ["OAI"]

logging:
  log_prompt: false
  log_generation_params: false
  log_requests: false

model:
  model_dir: models
  inline_model_loading: false
  use_dummy_models: false
  dummy_model_names: ["gpt-3.5-turbo"]
  model_name: {name}
  use_as_default: []
  max_seq_len: 131072
  tensor_parallel: true
  gpu_split_auto: true
  autosplit_reserve: [96]
  gpu_split: []
  rope_scale:
  rope_alpha:
  cache_mode: Q4
  cache_size: 131072
  chunk_size: 2048
  max_batch_size: 1
  prompt_template:
  vision: false
  num_experts_per_token:

draft_model:
  draft_model_dir: models
  draft_model_name:
  draft_rope_scale: 1.0
  draft_rope_alpha:
  draft_cache_mode: FP16

lora:
  lora_dir: loras
  loras:

embeddings:
  embedding_model_dir: models
  embeddings_device: cpu
  embedding_model_name:

sampling:
  override_preset: steady

developer:
  unsafe_launch: false
  disable_request_streaming: false
  cuda_malloc_backend: false
  uvloop: false
  realtime_process_priority: false
"""
FORCED = {
    "temperature": 0.01,
    "top_k": 1,
    "top_p": 0.1,
    "typical": 0.0,
    "tfs": 0.0,
    "max_tokens": 4096,
}
STEADY = "".join(f"{name}:\n  override: {value}\n  force: true\n" for name, value in FORCED.items())
KEY_FILE = f"api_key: [{API}, {OTHER}]\nadmin_key: {ADMIN}\n"


def fill(folder, files):
    """A text becomes a file, and a path a folder of links to its files."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        else:
            path.mkdir()
            for file in content.iterdir():
                (path / file.name).symlink_to(file)
    return folder


async def load(server, name, **body):
    """Returns its events."""
    body = {"model_name": name, **body}
    response = await server.http.post("/v1/model/load", json=body, headers=AS_ADMIN)
    assert response.status_code == 200, response.text
    return [json.loads(line[6:]) for line in response.text.splitlines() if line[:6] == "data: "]


async def get(server, path, headers=AS_API):
    response = await server.http.get(path, headers=headers)
    assert response.status_code == 200, response.text
    return response.json()


async def post(server, path, headers=AS_ADMIN, status=200, /, **body):
    response = await server.http.post(path, json=body, headers=headers)
    assert response.status_code == status, response.text
    return response.json()
