"""Results go to standard output and progress to standard error."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from otoflow import progress


def print_note(message: str) -> None:
    """Print `message` to standard error, with control characters escaped."""
    print(escape_control_characters(message), file=sys.stderr, flush=True)


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters escaped, so that a file name cannot inject terminal sequences."""
    return "".join(
        character if character.isprintable() or character == "\n" else repr(character)[1:-1]
        for character in text
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [[escape_control_characters(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths, strict=False)).rstrip())


@contextmanager
def show_progress_bars() -> Iterator[None]:
    """Show a progress bar per task on a terminal; otherwise print a line as each task starts."""
    if not sys.stderr.isatty():
        with progress.listening(lambda task, done, _: None if done else print_note(f"{task}...")):
            yield
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn

    bars = Progress(
        SpinnerColumn(finished_text="✓"),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.percentage:3.0f}%"),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
    )
    task_ids: dict[str, TaskID] = {}

    def update_bar(task: str, done: int, total: int) -> None:
        if task not in task_ids:
            task_ids[task] = bars.add_task(task)
        elif done == 0:
            bars.reset(task_ids[task])
        bars.update(task_ids[task], completed=done, total=total)

    with bars, progress.listening(update_bar):
        yield
