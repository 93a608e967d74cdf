"""Progress and tables. Progress goes to standard error, so that standard output holds only results."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from rich.table import Table

_LOG_EVERY_SECONDS = 30


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a bar. Where there is no terminal, it prints a line now and then."""
    console = Console(stderr=True, markup=False, highlight=False)
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(*columns, console=console, disable=not console.is_terminal, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        started = printed = time.monotonic()

        def advance(steps: int) -> None:
            nonlocal printed
            bar.advance(task, steps)
            if not console.is_terminal and time.monotonic() - printed > _LOG_EVERY_SECONDS:
                printed, done = time.monotonic(), bar.tasks[0].completed
                left = timedelta(seconds=round((printed - started) * (total - done) / done))
                console.print(f"{description}: {done / total:.0%}, {left} left")

        yield advance


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*header, title=title)
    for row in rows:
        table.add_row(*row)
    # Labels are the user's text, not markup.
    Console(markup=False, emoji=False, highlight=False).print(table)
