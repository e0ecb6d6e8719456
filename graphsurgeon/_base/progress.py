"""A progress bar on stderr that leaves nothing behind."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(title: str, total: int | None, show: bool | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances it. With `show=None`, it shows in a terminal or a notebook only."""
    if not (sys.stderr.isatty() or "ipykernel" in sys.modules if show is None else show):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=not show, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda count: bar.advance(task, count)
