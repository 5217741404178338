"""The tables on the terminal. Users' text is never read as markup."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from groot_thor_ros.replay import wording
from groot_thor_ros.replay.results import Results


def print_tables(results: Results, summary: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(plain(f"{summary['recording']} through {wording.policy_name(summary['policy'])}"))
    for section in wording.sections(summary):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for at, column in enumerate(section.columns):
            table.add_column(column, justify="right" if at else "left", no_wrap=True)
        for row in section.rows:
            table.add_row(*map(plain, row))
        console.print(f"\n{plain(section.title)}", style="bold")
        # A narrow terminal would otherwise cut digits off.
        Console(markup=False, emoji=False, width=10_000).print(table)
        if section.caption:
            console.print(plain(section.caption))
    console.print()
    for line in wording.facts(results, summary):
        console.print(plain(line))
    if verdict := wording.verdict(summary):
        console.print(plain(verdict), style="bold green" if summary["check"]["passed"] else "bold red")


def plain(text: str) -> str:
    """Names from a recording must not steer the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)
