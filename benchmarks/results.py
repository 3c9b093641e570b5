"""Fills the tables of README.md and docs/ from the measurements in benchmarks/results.jsonl.

    python -m benchmarks.results                                    # after an edit of the file or of a table's marker
    python -m benchmarks.results new.json --versions "commit abc1234" --method "`python -m benchmarks speed`"

A new file holds JSON lines like those of results.jsonl, or what `python -m benchmarks --json` wrote. CONTRIBUTING.md
describes the markers.
"""

import argparse
import json
import re
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import yaml  # type: ignore[import-untyped]

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results.jsonl"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MARKED = re.compile(r"^(<!-- results\n(.*?)-->\n).*?^(<!-- end -->)", re.DOTALL | re.MULTILINE)
NAMES = ("suite", "case", "who")
CONDITIONS = ("device", "versions", "method")
LONGEST_LABEL = 28  # that a caption repeats
Result = dict[str, Any]  # its `NAMES` and `CONDITIONS`, and the measured values
Run = dict[str, Result]  # the results of one case under the same conditions, by `who`


def read(path: Path) -> list[Result]:
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in text.splitlines() if line]
    return [
        {"suite": suite, "case": case, "who": "upstream" if who == "peer" else who} | row
        for suite, libraries in json.loads(text).items()
        for who, rows in libraries.items()
        for case, row in rows.items()
        if "device" in row  # the others failed before they measured anything
    ]


def conditions(result: Result) -> tuple[str, ...]:
    return tuple(result[key] for key in CONDITIONS)


def runs(results: list[Result]) -> dict[tuple[str, str], list[Run]]:
    """The runs of each suite and case, in the file's order. Lines with equal names and conditions add up."""
    cases: dict[tuple[str, str], dict[tuple[str, ...], Run]] = {}
    for result in results:
        if missing := [key for key in (*NAMES, *CONDITIONS) if not result.get(key)]:
            raise ValueError(f"a result lacks {', '.join(missing)}: {result}")
        run = cases.setdefault((result["suite"], result["case"]), {}).setdefault(conditions(result), {})
        run.setdefault(result["who"], {}).update(result)
    return {name: list(by_conditions.values()) for name, by_conditions in cases.items()}


def current(results: list[Result]) -> list[Result]:
    """Leaves out each run whose libraries a later run of the same case has all measured."""
    return [
        result
        for history in runs(results).values()
        for index, run in enumerate(history)
        if not any(run.keys() <= later.keys() for later in history[index + 1 :])
        for result in run.values()
    ]


def latest(history: list[Run], against: str | None) -> Run:
    """A ratio never joins two runs, so a newer run without the other library does not count."""
    return next((run for run in reversed(history) if against in run), history[-1])


def number(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def cell(chosen: list[Run], column: dict[str, Any]) -> str:
    """One value, or ours beside another library's. Several cases give the geometric mean of their ratios."""
    ours: list[Any] = [run.get(column["who"], {}).get(column["field"]) for run in chosen]
    theirs: list[Any] = [run.get(column["against"], {}).get(column["field"]) for run in chosen]
    if None in theirs or None in ours:
        return number(ours[0]) if len(chosen) == 1 and column["show"] != "ratio" else ""
    pair = f"{number(ours[0])} / {number(theirs[0])}"
    if column["show"] == "values" or isinstance(ours[0], str):
        return pair if len(chosen) == 1 else ""
    mean = geometric_mean(other / own for own, other in zip(ours, theirs, strict=True))
    mean = 1 / mean if column.get("rate") else mean
    ratio = f"{mean:.{2 if mean < 1.2 else 1}f}×"
    return ratio if column["show"] == "ratio" or len(chosen) > 1 else f"{pair} ({ratio})"


def entries(given: Any, key: str, label: str = "{}") -> dict[str, dict[str, Any]]:
    """The rows or columns of a marker by their labels. A plain value stands for `{key: value}`."""
    named = given if isinstance(given, dict) else {label.format(name): name for name in given}
    return {str(name): entry if isinstance(entry, dict) else {key: entry} for name, entry in named.items()}


def table(marker: dict[str, Any], results: list[Result]) -> str:
    """The Markdown table that a marker asks for, and below it the conditions of its rows."""
    known, marker = runs(results), {"who": "ours", "against": None, "show": "both"} | marker
    own = [result for result in results if result["suite"] == marker.get("suite")]
    rows = entries(marker.get("rows") or [result["case"] for result in own], "case", marker.get("label", "{}"))
    fields = [field for result in own for field in result if field not in (*NAMES, *CONDITIONS)]
    columns = entries(marker.get("columns") or fields, "field")
    lines, notes = [[marker.get("head", ""), *columns]], dict[tuple[str, ...], dict[str, None]]()
    for label, row in rows.items():
        row = marker | row
        names = [(row["suite"], case) for case in (row["case"] if isinstance(row["case"], list) else [row["case"]])]
        if missing := [name for name in names if name not in known]:
            raise ValueError(f"there is no result for {missing}")
        chosen = [latest(known[name], row["against"]) for name in names]
        lines.append([label, *(cell(chosen, row | column) for column in columns.values())])
        short_name = label if len(label) <= LONGEST_LABEL else f"Row {len(lines) - 1}"
        sources = dict.fromkeys(conditions(next(iter(run.values()))) for run in chosen)
        for source in sources:
            notes.setdefault(source, {})[short_name + " in part" * (len(sources) > 1)] = None
    text = [f"| {' | '.join(line)} |" for line in lines]
    text.insert(1, "|---" * len(lines[0]) + "|")
    commonest, *others = sorted(notes, key=lambda note: -len(notes[note]))
    captions = ["; ".join(commonest), *(f"{', '.join(notes[note])}: {'; '.join(note)}" for note in others)]
    return "\n".join([*text, "", *(f"<sub>{caption}.</sub>" for caption in captions)])


def filled(page: str, results: list[Result]) -> str:
    return MARKED.sub(lambda found: f"{found[1]}\n{table(yaml.safe_load(found[2]), results)}\n\n{found[3]}", page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("new", nargs="*", type=Path, help="files with results to add")
    for key in CONDITIONS:
        parser.add_argument(f"--{key}", help="for the new results that name none")
    arguments = parser.parse_args()
    defaults = {key: getattr(arguments, key) for key in CONDITIONS}
    try:
        results = current(read(RESULTS) + [defaults | result for path in arguments.new for result in read(path)])
        pages = {path: filled(path.read_text(encoding="utf-8"), results) for path in PAGES}
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    lines = (json.dumps(dict.fromkeys(NAMES) | result, ensure_ascii=False) + "\n" for result in results)
    for path, text in (pages | {RESULTS: "".join(lines)}).items():
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
