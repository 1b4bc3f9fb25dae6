import subprocess
import sys
from importlib.metadata import version

from tests.support.server import TAILRACE

SLOW = {
    "asyncio",
    "fastapi",
    "httpx",
    "huggingface_hub",
    "jinja2",
    "numpy",
    "pydantic",
    "rich",
    "torch",
    "yaml",
}


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "tailrace", "serve", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "--port" in done.stdout and "typer" in imported
    assert imported & SLOW == set()


def test_version():
    done = subprocess.run([*TAILRACE, "--version"], capture_output=True, text=True, check=True)
    assert done.stdout == f"tailrace {version('tailrace')}\n"
