"""The arguments that several commands share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

from typer import Argument, Option

_LOG_SECONDS = 30

Model = Annotated[str, Argument(help="A folder, or a model's name on the Hugging Face hub.")]
RecipeText = Annotated[
    str | None,
    Option("--recipe", help="A scheme such as W8A8, rules such as 'W4A8,*.down_proj=W8A8', or a file of them."),
]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, npu... The default is the best one present.")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16, for all that is not quantized.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of a hub model.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run the code that comes with the model.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on stderr with the time left. It yields a function of the work done and its total."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(
        console=console, transient=console.is_terminal, redirect_stdout=False, speed_estimate_period=3600
    ) as bar:
        task, shown = bar.add_task(title, total=None), 0.0

        def update(done: int, total: int) -> None:
            nonlocal shown
            bar.update(task, completed=done, total=total)
            if not console.is_terminal and (elapsed := bar.tasks[0].elapsed or 0) >= shown + _LOG_SECONDS:
                shown = elapsed
                console.print(bar.get_renderable())  # Rich itself draws only on a terminal

        yield update
