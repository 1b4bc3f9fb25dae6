"""Programs that some tests need, and that a developer may not have."""

import os
import shutil

import pytest


def need(present, name):
    """Only CI fails without it."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def program(*names):
    """The path of the first that is installed."""
    found = next(filter(None, map(shutil.which, names)), None)
    need(found, names[0])
    return found
