"""Prints the command reference from the commands themselves. `make compile` keeps it in docs/commands.md."""

import inspect
from collections.abc import Iterator
from typing import Any

import typer

from otoflow_cli.main import app

_INTRODUCTION = """\
# Commands

<!-- Written by `make compile`. Edit the commands' help, not this page. -->

Results go to standard output and progress to standard error. A mistake gives one message, with its cause and
remedy, and a status other than 0. [Storage](storage.md#settings) lists the environment's settings.
"""


def iterate_commands(group: Any = None, path: str = "otoflow") -> Iterator[tuple[str, Any]]:
    """Yield (full name, command) for each runnable command in `group`, by default the root."""
    group = group or typer.main.get_command(app)
    context = typer.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if hasattr(command, "list_commands"):
            yield from iterate_commands(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def render_reference() -> str:
    """Return the command reference as Markdown."""
    commands_by_path = dict(iterate_commands())
    contents = " · ".join(
        f"[{path.removeprefix('otoflow ')}](#{path.replace(' ', '-')})" for path in commands_by_path
    )
    sections = [_render_section(path, command) for path, command in commands_by_path.items()]
    return "\n".join([_INTRODUCTION, f"{contents}\n", *sections])


def _render_section(path: str, command: Any) -> str:
    lines = [f"## {path}", "", inspect.cleandoc(command.help)]
    if command.params:
        lines += ["", "| Give | Meaning | Default |", "|---|---|---|"]
        for parameter in command.params:
            cells = (
                f"`{_format_usage(parameter, typer.Context(command))}`",
                parameter.help or "",
                _format_default(parameter),
            )
            lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


def _format_usage(parameter: Any, context: typer.Context) -> str:
    kind = parameter.display_type(context).strip("<>")
    value = parameter.metavar or (kind if "|" in kind else parameter.name.upper())
    if parameter.param_type_name == "argument":
        return value
    return parameter.opts[0] if parameter.is_flag else f"{parameter.opts[0]} {value}"


def _format_default(parameter: Any) -> str:
    if parameter.required:
        value = "required"
    elif isinstance(parameter.show_default, str):
        value = parameter.show_default
    elif parameter.default in (None, "") or parameter.default is False:
        value = ""
    else:
        value = f"`{parameter.default}`"
    return ", or else ".join(filter(None, [parameter.envvar and f"`${parameter.envvar}`", value]))


if __name__ == "__main__":
    print(render_reference(), end="")
