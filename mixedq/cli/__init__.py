"""The `mixedq` command. Its modules import torch only inside their commands, so that help is instant."""

import sys
from importlib import import_module
from importlib.util import find_spec

import typer

from mixedq.errors import MixedQError

_COMMANDS = ("run", "inspect", "eval", "quantize", "selftest", "bench")

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def _describe() -> None:
    """Run any quantized checkpoint on any hardware."""


for _name in _COMMANDS:
    if find_spec(f"mixedq.cli.{_name}"):
        app.command(_name)(import_module(f"mixedq.cli.{_name}").command)


def main() -> None:
    try:
        app(prog_name="mixedq")
    except MixedQError as error:
        print(f"mixedq: {error}", file=sys.stderr)
        sys.exit(2)
