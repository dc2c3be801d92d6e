"""How a summary is shown: as text, as a page and as a sheet. The summaries are made up, with no model."""

import gc
import json
import os
import re
import shutil
import sys
from dataclasses import replace
from datetime import date, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from openpyxl import load_workbook

from batchicl.analysis import Summary
from batchicl.app.summaries.grouping.groups import BLANK
from batchicl.app.summaries.summary import NO_ANSWER
from batchicl.app.summaries.topics.clusters import Topic
from batchicl.data.writing import SHEET_COLUMNS, write_table

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MONTHS = [f"2026-{month:02}" for month in range(1, 13)]
WEEKS = [f"week of {day:%Y-%m-%d}" for day in pd.date_range("2026-01-05", periods=52, freq="7D")]
TEAMS = [f"team {number}" for number in range(20)]
LONG = "A complaint about a card payment that was declined abroad, although the account had enough money"
# Half the width of a share's interval, and of a change's.
MARGIN, CHANGE_MARGIN = 0.04, 0.06


def table_of(records, columns):
    """Names are kept as objects, since a column of strings holds neither None nor half an emoji."""
    table = pd.DataFrame(records, columns=columns, dtype=object)
    types = dict.fromkeys(["share", "change", "low", "high"], float) | {"count": int, "is_real": "boolean"}
    return table.astype({name: kind for name, kind in types.items() if name in columns})


def made_up(shares, groups=(None,), kind="categories", checks=10, rows=400, topics=()):
    """`shares` has each label's share of each group. `checks` is for every group, or a list with each one's."""
    checks = np.broadcast_to(checks, len(groups)).tolist()
    margin, change_margin = (MARGIN, CHANGE_MARGIN) if any(checks) else (np.nan, np.nan)
    ordered = [group for group in groups if group != BLANK or kind == "categories"]

    def compare(before, group, label, change):
        is_real = abs(change) > change_margin if any(checks) else None
        return [before, group, label, change, change - change_margin, change + change_margin, is_real]

    lines, changes, trends = [], [], []
    for at, group in enumerate(groups):
        for label, own in shares.items():
            share = np.nan if label == NO_ANSWER and any(checks) else own[at]
            lines.append([group, label, round(own[at] * rows), share, *np.clip([share - margin, share + margin], 0, 1)])
            if at:
                changes.append(compare(groups[at - 1], group, label, share - own[at - 1]))
    for label, own in shares.items() if kind != "categories" and len(ordered) > 2 else ():
        rise = np.polyfit(np.linspace(0, 1, len(ordered)), own[: len(ordered)], 1)[0]
        trends.append([*compare(ordered[0], ordered[-1], label, rise), "trend"])
        trends.append([*compare(ordered[0], ordered[-1], label, own[len(ordered) - 1] - own[0]), "first to last"])
    table = table_of(lines, ["group", "label", "count", "share", "low", "high"])
    change_columns = ["before", "group", "label", "change", "low", "high", "is_real"]
    return Summary(
        shares=table.drop(columns="group") if groups[0] is None else table,
        changes=table_of(changes, change_columns),
        trends=table_of(trends, [*change_columns, "kind"]),
        groups=table_of(zip(groups, [rows] * len(groups), checks, strict=True), ["group", "rows", "checks"]),
        group_kind=kind,
        unfamiliar=list(topics),
        rows=rows * len(groups),
        checks=sum(checks),
        accuracy=(0.85, 0.75, 0.92) if any(checks) else None,
        source="tickets.csv",
    )


def topic_of(words, counts, reasons=(), rows=400):
    typical = [f"My {words[0]} has not arrived, and it has been two weeks.", f"Where is the {words[0]}?"]
    shares = {group: count / rows for group, count in counts.items()}
    return Topic(list(range(sum(counts.values()))), typical, words, counts, shares, list(reasons))


def drifting(labels, groups):
    chance = np.random.default_rng(0)
    first, last = chance.dirichlet(np.ones(len(labels)), 2)
    shares = np.linspace(first, last, len(groups)) * chance.uniform(0.8, 1.2, (len(groups), len(labels)))
    return dict(zip(labels, (shares / shares.sum(1, keepdims=True)).T, strict=True))


def large_summaries():
    eight = ["billing", "login", "delivery", "refund", "bug", "praise", "cancellation", None]
    forty = [f"{LONG} {number}" if number % 3 == 0 else f"card_payment_not_recognised_{number}" for number in range(40)]
    reasons = ["The earlier rows have hardly any like it."]
    parcel = topic_of(["parcel", "courier", "late"], {"2026-11": 20, "2026-12": 60}, reasons)
    dated, files = [*MONTHS, BLANK], ["support_tickets_january_2026.csv", "support_tickets_february_2026.csv"]
    some_checks = [0 if at % 5 == 1 else 5 for at in range(20)]
    weekly = [topic_of([f"word{n}", "parcel", "late"], dict.fromkeys(WEEKS[n:], 30 - n)) for n in range(12)]
    in_team = topic_of(["parcel"], {"team 3": 50}, reasons)
    return {
        "months": made_up(drifting([*eight, NO_ANSWER], dated), dated, "dates", some_checks[:13], topics=[parcel]),
        "classes": made_up(drifting(forty, [None])),
        "teams": made_up(drifting(eight, TEAMS), TEAMS, checks=some_checks, topics=[in_team]),
        "files": made_up(drifting(forty, files), files, "sequence", [50, 0]),
        "counts": made_up(drifting(forty, MONTHS), MONTHS, "dates", checks=0, rows=123_456),
        "topics": made_up({}, WEEKS, "dates", checks=0, topics=weekly),
    }


def saved(summary, path):
    summary.save(path)
    if path.suffix == ".html":
        return path.read_text("utf-8")
    return pd.read_excel(path) if path.suffix == ".xlsx" else pd.read_csv(path)


def test_a_steady_fall_is_told_once_with_its_shares():
    falling = np.array([0.46, 0.42, 0.33, 0.25, 0.15, 0.11])
    summary = made_up({"billing": falling, "other": [0.2] * 6}, MONTHS[:6], "dates")
    assert summary.describe_changes() == [
        "billing is on a downward trend, by 32 to 44 points. It was 46% in 2026-01, and 11% in 2026-06."
    ]


def test_a_spike_is_told_as_a_step_and_the_blank_group_is_no_period():
    summary = made_up({"bug": [0.1, 0.1, 0.4, 0.12, 0.1, 0.9]}, [*MONTHS[:5], BLANK], "dates")
    assert summary.describe_changes() == ["bug rose from 10% in 2026-02 to 40% in 2026-03, by 24 to 36 points."]


def test_categories_are_compared_with_no_talk_of_time():
    summary = made_up({"bug": [0.4, 0.1]}, ["EU", "US"])
    assert summary.describe_changes() == ["bug is higher in EU than in US, by 24 to 36 points: 40% against 10%."]
    remarks = made_up({"bug": [0.4, 0.41, 0.42]}, ["EU", "US", "UK"]).describe_changes()
    assert remarks[0] == "No difference is clear from these checks." and "only with the next" in remarks[1]


def test_a_list_of_changes_says_when_it_is_cut():
    lines = made_up({f"c{n}": [0, 0.1 + n / 100] for n in range(11)}, MONTHS[:2], "dates").describe_changes()
    assert len(lines) == 9 and lines[0].startswith("c10 rose") and "8 strongest of 11" in lines[-1]


def test_without_checks_only_large_moves_beyond_noise_are_told_as_unconfirmed():
    def told(shares, rows):
        return made_up({"bug": shares}, MONTHS[: len(shares)], "dates", checks=0, rows=rows).describe_changes()

    assert told([0.1, 0.3], 400)[0] == "bug rose from 10% in 2026-01 to 30% in 2026-02 (unconfirmed)."
    assert "upward trend (unconfirmed)" in told([0.1, 0.1, 0.2, 0.3, 0.3], 400)[0]
    assert told([0.1, 0.2], 30) == told([0.1, 0.12], 100_000) == told([0, 1], 3) == []


def test_a_group_with_no_checks_is_named_wherever_its_figures_are(tmp_path):
    summary = made_up({"a": [0.7, 0.4], "b": [0.3, 0.6]}, ["jan.csv", "feb.csv"], "sequence", checks=[50, 0])
    text = repr(summary)
    assert "feb.csv has no checks of its own" in text and "only for the groups that have checks" in text
    assert re.search(r"feb.csv \(no checks\) +a +40.0%", text) and "to 40% in feb.csv (no checks)" in text
    assert saved(summary, tmp_path / "s.html").count('<div class="unchecked">') == 2
    sheet = saved(summary, tmp_path / "s.csv")
    assert sheet["Rows checked"].tolist() == [50, 50, 0, 0]
    assert sheet["Note"].notna().tolist() == [False, False, True, True]
    assert "only for" not in repr(made_up({"a": [0.7, 0.4]}, ["jan.csv", "feb.csv"]))


@pytest.mark.parametrize("checks", [0, 50])
def test_unanswered_rows_have_a_line_and_an_explanation(checks, tmp_path):
    summary = made_up({"a": [0.5], None: [0.2], NO_ANSWER: [0.3]}, checks=checks)
    for shown in (repr(summary), saved(summary, tmp_path / "s.html")):
        assert "no answer for 120 rows" in shown and "(no class)" in shown and not re.search(r"\bnan\b", shown)
        assert ("share these rows out" in shown) == bool(checks)
    sheet = saved(summary, tmp_path / "s.csv").set_index("Kind")
    assert sheet.loc["no answer", "Model's count"] == 120
    assert_allclose(sheet["Share (%)"], [50, 20, np.nan if checks else 30])


@pytest.mark.parametrize(
    ("groups", "kind", "has_line"),
    [(MONTHS[:4], "dates", True), ([*MONTHS[:3], BLANK], "dates", False), (TEAMS, "sequence", False)],
)
def test_only_four_or_more_dates_get_a_line(groups, kind, has_line, tmp_path):
    page = saved(made_up(drifting("ab", groups), groups, kind), tmp_path / "s.html")
    assert ("<polyline" in page) == has_line and ("<rect" in page) != has_line
    assert all(group in page.partition("Exact figures")[0] for group in groups)


def test_the_blank_group_is_no_part_of_a_line(tmp_path):
    groups = [*MONTHS[:5], BLANK]
    page = saved(made_up({"a": [0.5] * 6}, groups, "dates"), tmp_path / "s.html")
    assert len(re.search(r'<polyline points="(.*?)"', page)[1].split()) == 5
    assert BLANK in page.partition("Exact figures")[0]


@pytest.mark.parametrize("shares", [{}, {"a": [1, 0.85], None: [0, 0.15]}])
def test_a_topic_has_its_count_and_share_in_each_group(shares, tmp_path):
    topic = topic_of(["parcel", "late"], {"2026-02": 60}, ["It is far from the examples."] if shares else [])
    summary = made_up(shares, MONTHS[:2], "dates", checks=0, topics=[topic])
    assert re.search(r"2026-01 +0 rows +0%\n +2026-02 +60 rows +15%", repr(summary))
    page = saved(summary, tmp_path / "s.html")
    assert re.search(r"2026-02</bdi>.{0,200}>15%</b> <small[^>]*>60 rows", page)
    assert all(reason in page and reason in repr(summary) for reason in topic.reasons)
    sheet = saved(summary, tmp_path / "s.csv").query("Label == 'parcel, late'")
    assert sheet[["Group", "Model's count", "Share (%)"]].values.tolist() == [["2026-01", 0, 0], ["2026-02", 60, 15]]


def test_next_commands_stand_alone_on_their_lines():
    commands = ["batchicl label 'a  b.csv' --check", f"batchicl summarise {'long/' * 40}c.csv"]
    summary = replace(made_up({"a": [1]}), next_step="\n".join(commands))
    assert repr(summary).splitlines()[-3:] == ["Next:", *commands]


def test_a_long_table_keeps_the_latest_periods_whole():
    text = repr(made_up(drifting(range(40), MONTHS), MONTHS, "dates"))
    assert re.findall(r"(?m)^2026-\d\d", text) == np.repeat(MONTHS[-3:], 40).tolist() and "9 other groups" in text


def test_the_sheet_has_whole_labels_percentages_trends_and_blanks(tmp_path):
    shares = {f"{LONG} 1": [0.2, 0.3, 0.4], f"{LONG} 2": [0.8, 0.7, 0.6]}
    summary = made_up(shares, MONTHS[:3], "dates")
    sheet = saved(summary, tmp_path / "s.csv")
    assert set(sheet["Label"]) == set(shares) and sheet["Share (%)"][:2].tolist() == [20, 80]
    trend = sheet[sheet["Kind"] == "trend"].iloc[0]
    assert trend[["Compared with", "Change (% points)", "Change is clear"]].tolist() == ["2026-01", 20, "yes"]
    assert saved(made_up(shares, MONTHS[:3], "dates", checks=0), tmp_path / "s.csv")["Change is clear"].isna().all()

    for name in ("s.xlsx", "s.parquet", "s.jsonl"):
        summary.save(tmp_path / name)
    book = load_workbook(tmp_path / "s.xlsx").active
    assert (book["D1"].value, book["D2"].value, book["D2"].number_format) == ("Share", 0.2, "0.0%")
    assert book.column_dimensions["C"].width > book.column_dimensions["D"].width
    assert_allclose(pd.read_parquet(tmp_path / "s.parquet")["Share (%)"], sheet["Share (%)"])
    assert json.loads((tmp_path / "s.jsonl").read_text().splitlines()[0])["Change (% points)"] is None


@pytest.mark.parametrize("groups", [2, 5])
def test_users_text_stays_text_in_reports(groups, tmp_path):
    by = [f"<b>{number}" for number in range(groups)]
    topic = topic_of(["<script>"], {by[0]: 9}, ["<script>"])
    summary = made_up(drifting(["<script>", "=1+1"], by), by, "dates", checks=range(groups), topics=[topic])
    summary = replace(summary, source="</title><script>", notes=["<script>"])
    page = saved(summary, tmp_path / "s.html")
    assert "<script>" not in page and not re.search(r"<b>\d", page) and "&lt;script&gt;" in page and "<svg" in page
    assert "'=1+1" in saved(summary, tmp_path / "s.csv")["Label"].tolist()
    sheet = saved(summary, tmp_path / "s.xlsx").query("Kind == 'class'")
    assert sheet["Label"][1] == "=1+1"
    assert_allclose(sheet["Share at most"], summary.shares["high"], atol=1e-4)


@pytest.mark.parametrize("suffix", [".html", ".csv", ".xlsx", ".jsonl", ".parquet"])
def test_escape_codes_and_half_an_emoji_are_spelled_out(suffix, tmp_path):
    odd = "\x1b[2J\x9b\u202e\ud83d"
    groups = [f"a{odd}", f"b{odd}"]
    topic = topic_of([odd], {groups[0]: 9}, [odd])
    summary = made_up({odd: [0.1, 0.9]}, groups, checks=[9, 0], topics=[topic])
    summary = replace(summary, source=odd, notes=[odd], next_step=odd)
    assert repr(summary).replace("\n", "").isprintable() and r"\x1b[2J\x9b\u202e\ud83d" in repr(summary)
    summary.save(path := tmp_path / f"s{suffix}")
    readers = {".xlsx": pd.read_excel, ".parquet": pd.read_parquet}
    assert r"\ud83d" in (readers[suffix](path)["Label"][0] if suffix in readers else path.read_text("utf-8"))


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM and "CI" not in os.environ, reason="needs chromium on PATH")
def test_large_pages_fit_a_phone_and_load_nothing(tmp_path):
    from playwright.sync_api import sync_playwright

    cut = """[...document.querySelectorAll('.value, td, text')].filter(each => {
        const box = each.getBoundingClientRect()
        return box.left < 0 || box.right > 360 || each.matches('.value') && each.scrollWidth > each.clientWidth
    }).map(each => each.textContent)"""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(viewport={"width": 360, "height": 740})
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        for name, summary in large_summaries().items():
            page.set_content(saved(summary, tmp_path / "s.html"))
            assert page.evaluate("document.documentElement.scrollHeight") < 5 * 740, name
            page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
            assert page.evaluate("document.documentElement.scrollWidth") == 360, name
            assert page.evaluate(cut) == [], name
        assert requests == []


def test_a_workbook_keeps_to_excels_columns_and_dates(tmp_path):
    path = tmp_path / "a.xlsx"
    with pytest.raises(ValueError, match="holds 16,384 columns, not 16,385"):
        write_table(path, "xlsx", ["a"] * (SHEET_COLUMNS + 1), [], list)
    write_table(path, "xlsx", "abc", [], lambda: [[date(1899, 12, 31), datetime(1850, 1, 2, 3), datetime(1900, 3, 1)]])
    cells = [cell.value for cell in load_workbook(path).active[2]]
    assert cells == ["1899-12-31", "1850-01-02 03:00:00", datetime(1900, 3, 1)]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_gives_one_error_for_a_workbook(monkeypatch):
    ignored = []
    monkeypatch.setattr(sys, "unraisablehook", ignored.append)
    with pytest.raises(OSError, match="No space left"):
        write_table(Path("/dev/full"), "xlsx", ["a"], [], lambda: [["text"]])
    gc.collect()
    assert ignored == []
