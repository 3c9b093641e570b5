"""Keeps the rows as they are measured, and sets them as Markdown tables."""

import json
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from tabulate import tabulate  # type: ignore[import-untyped]

from benchmarks.pool import LARGE, Job, Row
from fla.utils.files import atomic_write

MEANS = {"gated delta rule": LARGE, "KDA": tuple(f"kda: {shape}" for shape in LARGE)}
TIMES = ("forward ms", "on the GPU", "both ms", "both on the GPU")
THEIRS = {"peer": "upstream FLA", "FlashQLA": "upstream FLA with FlashQLA", "FlashInfer": "FlashInfer"}
Rows = dict[str, Row]


class Figures:
    def __init__(self, file: Path | None) -> None:
        self.file, self.rows = file, dict[str, dict[str, Rows]]()  # by suite, library and case

    def add(self, job: Job, row: Row) -> None:
        self.rows.setdefault(job.suite, {}).setdefault(job.library.name, {})[job.case] = row
        brief = "; ".join(f"{column} {cell(value)}" for column, value in row.items() if column != "device")
        print(f"{job.library.name}, {job.suite}, {job.case}: {brief}", file=sys.stderr, flush=True)
        if self.file:
            with atomic_write(self.file) as draft:
                draft.write_text(json.dumps(self.rows, indent=1))

    def complete(self, library: str) -> bool:
        rows = [row for suite in self.rows.values() for row in suite.get(library, {}).values()]
        return bool(rows) and not any("error" in row for row in rows)

    def tables(self, suite: str) -> str:
        rows = self.rows.get(suite, {})
        ours = rows.get("ours", {})
        text = table(suite, ours, rows.get("peer", {}), "peer")
        for name in ("FlashQLA", "FlashInfer"):
            if theirs := rows.get(name):
                text += table(suite, {case: ours.get(case, {}) for case in theirs}, theirs, name)
        return text


def cell(ours: Any, peer: Any = None, inverse: bool = False) -> str:
    first, second = ("–" if x is None else x if isinstance(x, str) else f"{x:.5g}" for x in (ours, peer))
    if peer is None or (isinstance(peer, str) and peer == ours):
        return first
    if isinstance(ours, str) or not (ours and peer):
        return f"{first} / {second}"
    return f"{first} / {second} ({ours / peer if inverse else peer / ours:.2f}×)"


def table(suite: str, ours: Rows, peer: Rows, who: str) -> str:
    errors, rows = suite == "accuracy", [*ours.values(), *peer.values()]
    columns = list(dict.fromkeys(column for row in rows for column in row if column not in ("device", "error")))
    legend = f"; ours / {THEIRS[who]} ({'ours over theirs' if errors else 'theirs over ours'})" if peer else ""
    lines = ["", f"{suite} on {', '.join(dict.fromkeys(row['device'] for row in rows if 'device' in row))}{legend}", ""]
    body = []
    for case in ours | peer:
        mine, theirs = ours.get(case, {}), peer.get(case, {})
        cells = (cell(mine.get(c), None if "floor" in c else theirs.get(c), errors) for c in columns)
        body.append([case, *cells])
    for name, cases in MEANS.items() if suite == "speed" else ():
        known = [c for c in TIMES if all(c in side.get(case, {}) for case in cases for side in (ours, peer))]
        means = {c: f"{geometric_mean(peer[case][c] / ours[case][c] for case in cases):.2f}×" for c in known}
        if means:
            body.append([f"{name}: geometric mean", *(means.get(c, "") for c in columns)])
    lines += [tabulate(body, ["case", *columns], "github", disable_numparse=True), ""]
    for name, side in (("ours", ours), (who, peer)):
        lines += [f"- {name}, {case}: {row['error']}" for case, row in side.items() if "error" in row]
    return "\n".join(lines) + "\n"
