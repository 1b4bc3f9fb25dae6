"""Docker may be absent, so this runs what the image would: its command, on its mounts."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.server import serving
from tests.support.tabby import KEY_FILE, STEADY, fill

ROOT = Path(__file__).parents[3]


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_image_s_command_passes_the_compose_file_s_health_check(tiny, tmp_path):
    dockerfile = (ROOT / "Dockerfile").read_text()
    service = yaml.safe_load((ROOT / "compose.yml").read_text())["services"]["tailrace"]
    mounts = {
        "/app/config.yml": "model: {model_name: one}\nsampling: {override_preset: steady}",
        "/app/api_tokens.yml": KEY_FILE,
        "/app/sampler_overrides/steady.yml": STEADY,
        "/models/one": tiny,
    }
    targets = tuple(re.search(r":(/[\w./]+)(:ro)?$", volume)[1] for volume in service["volumes"])
    assert all(path.startswith(targets) for path in mounts)
    for copied in " ".join(re.findall(r"^COPY (.*) \S+$", dockerfile, re.MULTILINE)).split():
        assert (ROOT / copied).exists()
        assert f"!{copied}\n" in (ROOT / ".dockerignore").read_text()

    fill(tmp_path, {path[1:]: content for path, content in mounts.items()})
    (tmp_path / "app/models").symlink_to(tmp_path / "models")
    command, *flags = json.loads(re.search(r"^CMD (.*)", dockerfile, re.MULTILINE)[1])
    assert command == "serve"
    with serving(None, *flags, cwd=tmp_path / "app") as server:
        _, *check = (
            word.replace("5000", str(server.port)) for word in service["healthcheck"]["test"]
        )
        assert b"healthy" in subprocess.run(check, capture_output=True, check=True).stdout
        assert server.summary.startswith("one\n")
