"""The entry point. Each command imports what it needs when it runs, so that `--help` is quick."""

import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tailrace.cli import batch, bench, chat, config, convert, perplexity, serve
from tailrace.cli.flags import ConfigCommand
from tailrace.core.errors import TailraceError


class _Commands(TyperGroup):
    def get_help_option(self, ctx: Any) -> Any:
        option: Any = super().get_help_option(ctx)
        option.default = False  # To check None, typer imports pydantic, which doubles the time.
        return option

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for command in self.commands.values():
            command.short_help = (command.help or "").partition("\n")[0]  # Wrapped, and not cut.
        super().format_commands(ctx, formatter)


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Help in boxes takes twice as long to appear.
)
app.command(cls=ConfigCommand)(serve.serve)
app.command(cls=ConfigCommand)(config.config)
for command in (chat.chat, batch.batch, bench.bench, convert.convert, perplexity.perplexity):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tailrace {version('tailrace')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A fast LLM inference engine for CPUs, in which every request ends, once and promptly."""


def main() -> None:
    try:
        app()
    except (TailraceError, OSError) as error:
        sys.exit(f"tailrace: {' '.join(str(error).splitlines())}")
