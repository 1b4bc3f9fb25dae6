"""Gives a command a flag for each engine option, from the table that declares them."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, get_args

import typer

from tailrace.core.fields import fields_of
from tailrace.core.options import Options

Command = TypeVar("Command", bound=Callable[..., None])

Model = Annotated[str, typer.Argument(help="A Hugging Face name, or a model's folder.")]


def with_engine_flags(*only: str) -> Callable[[Command], Command]:
    """Replaces the command's `**options`."""

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        for name, field in fields_of(Options).items():
            if only and name not in only:
                continue
            flag = typer.Option(
                f"--{name.replace('_', '-')}",
                help=(field.meta.description or "").replace("`", ""),
                rich_help_panel="Engine",
            )
            annotation: Any = Annotated[get_args(field.annotation)[0], flag]
            kind = inspect.Parameter.KEYWORD_ONLY
            own.append(inspect.Parameter(name, kind, default=field.default, annotation=annotation))
        command.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in own}
        return command

    return decorate
