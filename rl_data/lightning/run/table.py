"""Reads and writes CSV files, escaping text that a spreadsheet would run as a formula."""

import csv
import io
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

Row = dict[str, float]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def to_csv(rows: Iterable[Sequence[str | float | None]]) -> bytes:
    """Text that would be taken for a formula gets a leading apostrophe. None is an empty cell."""
    text = io.StringIO()
    writer = csv.writer(text)
    for row in rows:
        writer.writerow([f"'{cell}" if isinstance(cell, str) and _is_formula(cell) else cell for cell in row])
    return text.getvalue().encode()


def read_metrics(folder: Path) -> list[Row]:
    """The numbers in each row of a run's `metrics.csv`, under the names that they were logged with."""
    with (folder / "metrics.csv").open(newline="", encoding="utf-8-sig") as file:
        lines = csv.reader(file)
        names = [name.removeprefix("'") if _is_formula(name) else name for name in next(lines, [])]
        # A kill can leave the last line short.
        return [_numbers(names, cells) for cells in lines if len(cells) == len(names) and any(cells)]


def _is_formula(text: str) -> bool:
    return text.lstrip("'").startswith(_FORMULA_STARTS)


def _numbers(names: list[str], cells: list[str]) -> Row:
    row: Row = {}
    for name, text in zip(names, cells, strict=True):
        with suppress(ValueError):
            row[name] = float(text)
            row[name] = int(text)  # A count stays whole.
    return row
