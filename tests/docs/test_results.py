"""The manual's tables of figures are those of benchmarks/results.jsonl."""

import json
import re
import sys

import pytest

from benchmarks import results

MARKER = "<!-- results\nsuite: s\nagainst: upstream\nrows: {A: a, Mean: [a, b]}\n-->\nstale\n<!-- end -->\n"


def result(case, who, ms, device="GPU 1"):
    return {"suite": "s", "case": case, "who": who, "device": device, "versions": "v", "method": "m", "ms": ms}


PAIRS = [result("a", "ours", 1), result("a", "upstream", 2), result("b", "ours", 1), result("b", "upstream", 8)]


@pytest.mark.parametrize("path", results.PAGES, ids=lambda path: path.stem)
def test_the_page_is_in_sync(path):
    page = path.read_text(encoding="utf-8")
    assert page == results.filled(page, results.read(results.RESULTS)), "run `python -m benchmarks.results`"
    assert page.count("\n<!-- results") == len(results.MARKED.findall(page))


@pytest.mark.parametrize("path", results.PAGES, ids=lambda path: path.stem)
def test_no_table_of_measurements_is_written_by_hand(path):
    headers = re.findall(r"^(\|.*)\n\|---", results.MARKED.sub("", path.read_text(encoding="utf-8")), re.MULTILINE)
    assert [header for header in headers if re.search(r"\b(µs|ms|MiB|seconds|[Ss]peedup)\b", header)] == []


def test_a_table_has_pairs_means_and_conditions():
    page = results.filled(MARKER, PAIRS)
    assert "| A | 1 / 2 (2.0×) |\n| Mean | 4.0× |\n\n<sub>GPU 1; v; m.</sub>" in page and "stale" not in page


def test_a_ratio_never_joins_two_runs():
    alone = results.current([*PAIRS, result("a", "ours", 0.5, "GPU 2")])
    assert results.filled(MARKER, alone) == results.filled(MARKER, PAIRS)
    both = results.current([*alone, result("a", "upstream", 4, "GPU 2")])
    assert len(both) == 4 and "| A | 0.5 / 4 (8.0×) |" in results.filled(MARKER, both)


def test_the_command_adds_a_benchmarks_file_or_changes_nothing(tmp_path, monkeypatch, capsys):
    page, kept, new = tmp_path / "page.md", tmp_path / "results.jsonl", tmp_path / "new.json"
    page.write_text(MARKER)
    kept.write_text("".join(json.dumps(each) + "\n" for each in PAIRS))
    rows = {who: {"a": {"ms": ms, "device": "GPU 2"}} for who, ms in (("ours", 1), ("peer", 3))}
    new.write_text(json.dumps({"s": rows}))
    monkeypatch.setattr(results, "PAGES", [page])
    monkeypatch.setattr(results, "RESULTS", kept)
    monkeypatch.setattr(sys, "argv", ["results", str(new), "--versions", "w"])
    with pytest.raises(SystemExit):
        results.main()
    assert "lacks method" in capsys.readouterr().err and page.read_text() == MARKER
    sys.argv += ["--method", "n"]
    results.main()
    assert "| A | 1 / 3 (3.0×) |" in page.read_text("utf-8") and len(results.read(kept)) == 4
