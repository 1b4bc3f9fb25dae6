"""`tailrace config`"""

import os
import sys
from pathlib import Path
from typing import Any

import msgspec

from tailrace.cli.flags import with_config_flags
from tailrace.cli.serve import ConfigFile, OptionalModel
from tailrace.config.keys import KEYS, SECRETS, SECTIONS, TWINS
from tailrace.config.layers import Config, load_config


@with_config_flags
def config(model: OptionalModel = None, config: ConfigFile = None, **flags: Any) -> None:
    """Print the settings that `serve` would use, each with its source."""
    from tailrace.config.recipe import configured, recipe_for, server_notes

    settings = load_config(model, config, flags, os.environ)
    notes = server_notes(settings)
    if settings["model_name"]:
        name, place = configured(settings, "model_name", "model_dir")
        if Path(place).exists():  # Nothing is downloaded.
            settings = recipe_for(settings, name, place, None).settings
            notes += settings.notes
    for note in notes:
        print(note, file=sys.stderr)
    for section in SECTIONS:
        if lines := [_line(settings, name) for name in KEYS if _shown(settings, section, name)]:
            print(f"{section}:", *lines, sep="\n")


def _shown(settings: Config, section: str, name: str) -> bool:
    """Of a pair of names for one thing, only one appears."""
    replaced = name in TWINS or any(TWINS.get(given) == name for given in settings.given)
    wanted = name in settings.given or not (KEYS[name].instead or replaced)
    return KEYS[name].section == section and wanted


def _line(settings: Config, name: str) -> str:
    source = settings.given[name].source if name in settings.given else "default"
    if name in SECRETS and settings[name]:
        return f"  {name}:  # {source}, hidden"
    effect = f", no effect: {KEYS[name].instead}" if KEYS[name].instead else ""
    value = msgspec.json.format(msgspec.json.encode(settings[name]), indent=0).decode()
    return f"  {f'{name}: {value}':<38}  # {source}{effect}"
