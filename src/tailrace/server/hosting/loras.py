"""TabbyAPI's active set of adapters: those that a request gets unless it names its own."""

import logging
from collections.abc import Iterable

from tailrace.config.folders import Folder
from tailrace.config.keys import Lora
from tailrace.config.layers import Config
from tailrace.core.errors import InvalidRequest
from tailrace.engine.engine import Engine
from tailrace.engine.log import log


def lora_folder(config: Config) -> Folder:
    return Folder(config["lora_dir"], "lora_dir")


async def activate(engine: Engine, folder: Folder, wanted: Iterable[Lora]) -> list[Lora]:
    """Returns those that loaded. Running jobs keep the adapters that they began with."""
    for name in engine.loras:
        engine.unload_lora(name)
    active = {}
    for lora in wanted:
        try:
            await engine.load_lora(lora.name, folder.find(lora.name, "loras"), lora.scaling)
            active[lora.name] = lora
        except InvalidRequest as error:
            log(logging.WARNING, "an adapter is not used", name=lora.name[:128], error=error.reason)
    return list(active.values())
