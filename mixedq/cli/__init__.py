"""The `mixedq` command. Its modules import torch only inside their commands, so that help is instant."""

import sys
from typing import Annotated

import typer

from mixedq.cli import bench, eval, inspect, quantize, run, selftest
from mixedq.engines.collector import rare_collections
from mixedq.errors import MixedQError

app = typer.Typer(
    help="Run any quantized checkpoint on any hardware.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (run, inspect, eval, quantize, selftest, bench):
    app.command(module.__name__.rpartition(".")[2])(module.command)


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"mixedq {version('mixedq')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_version, is_eager=True)] = False,
) -> None:
    pass


def main() -> None:
    try:
        with rare_collections():
            app(prog_name="mixedq")
    except MixedQError as error:
        print(f"mixedq: {error}", file=sys.stderr)
        sys.exit(2)
