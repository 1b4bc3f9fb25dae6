"""Builds of the native code other than the one that is installed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

MARKS = [pytest.mark.builds, pytest.mark.timeout(1800)]  # CI gives them only spare time.
ROOT = Path(__file__).parents[2]
CMAKE = shutil.which("cmake", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def build(name, target, *options):
    folder = ROOT / "build" / name
    subprocess.run([CMAKE, "-S", ROOT, "-B", folder, *options], check=True)
    subprocess.run([CMAKE, "--build", folder, "--parallel", "2", "--target", target], check=True)
    return folder
