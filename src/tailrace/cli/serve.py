"""`tailrace serve`"""

import errno
import os
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tailrace.cli.flags import with_config_flags
from tailrace.config.folders import user_path
from tailrace.config.layers import CONFIG_FILE, load_config
from tailrace.core.errors import StartupError

if TYPE_CHECKING:
    from tailrace.server.tabby.model import Model

OptionalModel = Annotated[
    str | None,
    typer.Argument(
        help="A Hugging Face name, or a model's folder. Without it, ./config.yml is read."
    ),
]
ConfigFile = Annotated[Path | None, typer.Option(help="A config.yml, as TabbyAPI has it.")]


@with_config_flags
def serve(model: OptionalModel = None, config: ConfigFile = None, **flags: Any) -> None:
    """Serve a model over OpenAI's, Anthropic's and TabbyAPI's APIs."""
    import asyncio
    import gc
    import ipaddress
    import logging

    from tailrace.cli import logs
    from tailrace.config.recipe import server_notes
    from tailrace.engine.log import log
    from tailrace.server.tabby.key_file import keys_for
    from tailrace.server.tabby.switcher import Switcher

    settings = load_config(model, config, flags, os.environ)
    if not (settings.file or settings["model_name"] or user_path(settings["model_dir"]).is_dir()):
        raise StartupError(f"Name a model, or start in a folder that has a {CONFIG_FILE}.")
    logs.configure(as_json=settings["log_format"] == "json")
    for note in server_notes(settings):
        log(logging.WARNING, note)
    host, listener = Switcher(settings), _listen(settings["host"], settings["port"])
    address, port = listener.getsockname()[:2]
    keys = keys_for(settings, address, public=not ipaddress.ip_address(address).is_loopback)

    def on_ready() -> None:
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        print(_summary(host.model))
        print(f"Dashboard at {url}/\nServing on {url}/v1", flush=True)
        gc.freeze()  # Later collections then skip all that start-up made.

    async def run() -> None:
        started = asyncio.create_task(host.start())
        await asyncio.to_thread(__import__, "tailrace.server.run")  # While the worker loads.
        from tailrace.server.app import build_app
        from tailrace.server.run import serve

        await serve(
            build_app(host, keys),
            host,
            started,
            listener,
            drain=settings["drain_timeout"],
            write_seconds=settings["unread_timeout"],
            on_ready=on_ready,
        )

    asyncio.run(run())


def _listen(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a busy port is reported at once."""
    try:
        choices = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, *_, address = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartupError(f"Port {port} is in use. Choose another with --port.") from None
        raise StartupError(
            f"Cannot listen on {host}:{port} ({error}). Check --host and --port."
        ) from None
    # Connections inherit this. Without it a token can wait 40 ms for the one before to be acked.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _summary(model: "Model | None") -> str:
    if not (model and (info := model.info)):
        return "No model is loaded. An admin can POST /v1/model/load."
    chosen = " (auto)" if model.recipe.settings["weights"] == "auto" else ""
    return (
        f"{model.recipe.name}\n"
        f"  weights  {info.weights}{chosen}, {info.weight_bytes / 1e6:,.0f} MB\n"
        f"  context  {info.context:,} tokens\n"
        f"  cache    {info.cache_tokens:,} tokens in {info.cache_mode}, "
        f"up to {info.cache_bytes / 1e6:,.0f} MB\n"
        f"  compute  {info.instruction_set}, {info.threads} threads"
    )
