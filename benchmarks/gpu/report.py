"""The figures so far, as JSON and as the table for the docs."""

import dataclasses
import json
from pathlib import Path

from benchmarks.gpu.rows import Row

_HEADER = """\
| Workload | Race | Rival | Peak, MiB | Step, ms | Time / first rival's | Added time / first rival's | Note |
|---|---|---|---|---|---|---|---|"""


def _line(row: Row) -> str:
    figures = [(row.peak_bytes, 2**-20, 0), (row.seconds, 1e3, 1), (row.over_peer, 1, 3), (row.added_share, 1, 2)]
    cells = ["" if value is None else f"{value * scale:,.{digits}f}" for value, scale, digits in figures]
    planned = "" if row.planning_seconds is None else f"planned in {row.planning_seconds:.1f} s"
    note = "; ".join(filter(None, [" ".join(row.note.split())[:200].replace("|", r"\|"), planned]))
    return "| " + " | ".join([f"`{row.workload}`", row.race, row.rival, *cells, note]) + " |"


class Report:
    """Both files are whole after every `add`, so a run that is cut off leaves what it had."""

    def __init__(self, stem: Path, machine: dict[str, str]) -> None:
        self._stem, self._machine = stem, machine
        self.rows: list[Row] = []
        self._title = ", ".join(f"{name}: {value}" for name, value in machine.items())
        print(f"\n{self._title}\n\n{_HEADER}", flush=True)
        self._write()

    def add(self, rows: list[Row]) -> None:
        self.rows += rows
        print(*map(_line, rows), sep="\n", flush=True)
        self._write()

    def _write(self) -> None:
        figures = {"machine": self._machine, "rows": [*map(dataclasses.asdict, self.rows)]}
        self._stem.with_suffix(".json").write_text(json.dumps(figures, indent=1))
        self._stem.with_suffix(".md").write_text("\n".join([self._title, "", _HEADER, *map(_line, self.rows), ""]))
