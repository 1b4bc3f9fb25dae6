"""`tailrace serve`"""

import errno
import socket
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from tailrace.cli.flags import Model, with_engine_flags
from tailrace.core.errors import StartupError

if TYPE_CHECKING:
    from tailrace.core.outputs import ModelInfo

Texts = list[str] | None


@with_engine_flags()
def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="Any but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 5000,
    api_key: Annotated[
        Texts, typer.Option(envvar="TAILRACE_API_KEY", help="A key for clients. Repeatable.")
    ] = None,
    admin_key: Annotated[
        Texts, typer.Option(envvar="TAILRACE_ADMIN_KEY", help="One that sees every request.")
    ] = None,
    allow_origin: Annotated[
        Texts, typer.Option(help="A web origin that may use the server, or *. Repeatable.")
    ] = None,
    drain_timeout: Annotated[
        float, typer.Option(min=0, help="Seconds that running requests get after SIGTERM.")
    ] = 20.0,
    log_format: Annotated[Literal["plain", "json"], typer.Option(help="On stderr.")] = "plain",
    **options: Any,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs."""
    import asyncio
    import gc
    import ipaddress
    import secrets

    from tailrace.cli import logs
    from tailrace.engine.engine import Engine

    api_keys, admin_keys = api_key or [], admin_key or []
    if not all(key.strip() for key in api_keys + admin_keys):
        raise StartupError("A key is blank. Give it a value, or leave the flag out.")
    engine, listener = Engine(model, **options), _listen(host, port)
    address, port = listener.getsockname()[:2]
    if not (api_keys or admin_keys or ipaddress.ip_address(address).is_loopback):
        api_keys = [secrets.token_urlsafe(24)]
        print(f"Other machines can reach {address}, so requests need this API key: {api_keys[0]}")
    logs.configure(as_json=log_format == "json")

    def on_ready() -> None:
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        print(_summary(engine.info, options["weights"]), f"Serving on {url}", sep="\n", flush=True)
        gc.freeze()  # Later collections then skip all that start-up made.

    async def run() -> None:
        started = asyncio.create_task(engine.start())
        await asyncio.to_thread(__import__, "tailrace.server.run")  # While the worker loads.
        from tailrace.server.app import build_app
        from tailrace.server.run import serve

        await serve(
            build_app(engine, api_keys, admin_keys, allow_origin or []),
            engine,
            started,
            listener,
            drain=drain_timeout,
            write_seconds=options["unread_timeout"],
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


def _summary(info: "ModelInfo", asked_weights: str) -> str:
    chosen = " (auto)" if asked_weights == "auto" else ""
    return (
        f"{info.name}\n"
        f"  weights  {info.weights}{chosen}, {info.weight_bytes / 1e6:,.0f} MB\n"
        f"  context  {info.context:,} tokens\n"
        f"  cache    {info.cache_tokens:,} tokens in {info.cache_mode}, "
        f"up to {info.cache_bytes / 1e6:,.0f} MB\n"
        f"  compute  {info.instruction_set}, {info.threads} threads"
    )
