"""The report of `quality` and `fit`: how it names rows, which doubts it lists, and what it says to do next."""

import json
import shlex
import unicodedata
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from tiny import coded, coded_sets, tagged, wrap

from batchicl import AutoBatchICL, analysis
from batchicl.app.cli.main import main
from batchicl.app.labelling.quality_report import Suspect
from batchicl.app.labelling.suspects import _context
from batchicl.data.examples import ColumnChoice, read_corrections, read_examples
from batchicl.data.labels_sheet import name_row
from batchicl.data.reading import read_labelled
from batchicl.task.spec import TaskSpec

TEXTS, LABELS = coded(45)
ONE_WRONG = [*LABELS[:9], "login", *LABELS[10:]]
WRONG_ROW = "row 11 of in.csv (Ticket ID T9)"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("exports").mkdir()
    pd.DataFrame({"Ticket ID": [f"T{n}" for n in range(45)], "text": TEXTS}).to_csv("exports/in.csv", index=False)
    return tmp_path


@pytest.fixture
def run(capsys):
    def run(*words):
        assert main(list(map(str, words))) == 0
        return capsys.readouterr().out

    return run


def write_labels(labels, changes=None, name="labels.jsonl", texts=TEXTS):
    """Write a labels file for the first texts. `changes` are more cells, by the index of the row."""
    rows = [
        {"row": at + 2, "text": texts[at], "label": label, "random": True, "Ticket ID": f"T{at}"}
        | {"file": "exports/in.csv", **(changes or {}).get(at, {})}
        for at, label in enumerate(labels)
    ]
    if name.endswith(".csv"):
        pd.DataFrame(rows).assign(kind="classification").to_csv(name, index=False)
    else:
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def read(name):
    return read_examples(read_labelled(name), TaskSpec(), ColumnChoice())


def ending(out):
    """Return the reason for the next step, and the words of its command."""
    *_, reason, command = out.splitlines()
    return reason, shlex.split(command.removeprefix("Next: batchicl "))


def test_the_report_names_the_row_the_model_and_the_next_command(model_folder, run):
    out = run("quality", "--examples", write_labels(ONE_WRONG), "--model", model_folder, "--report=report.html")
    page = Path("report.html").read_text()
    command = shlex.join(
        ["batchicl", "label", "exports/in.csv", "--model", str(model_folder), "--output", "labels.jsonl"]
    )
    for part in (WRONG_ROW, str(model_folder), "Recall: ", command, "Some labels are in doubt", "write true under"):
        assert part in out and part in page
    assert out.endswith(f"{command}\n")


def test_a_save_names_rows_as_fit_did_and_only_beside_the_examples(model_folder, run):
    skipped = {44: {"label": None, "status": "skipped"}}
    out = run("fit", "--examples", write_labels(ONE_WRONG, skipped), "--model", model_folder, "--save=router")
    assert WRONG_ROW in out and ending(out)[1][2:4] == ["--model", str(model_folder)]
    out = run("quality", "--model=router")
    assert WRONG_ROW in out and ending(out)[1][:4] == ["fit", "--examples", "YOUR_FILE", "--add"]
    examples = Path("router/batchicl_examples.json").read_text()
    assert "exports" not in examples and "T43" in examples and "T44" not in examples

    model = AutoBatchICL.from_pretrained("router")
    model.save_pretrained("bare", include_examples=False)
    files = [*Path("router").iterdir(), *Path("bare").iterdir()]
    assert [file for file in files if b"in.csv" in file.read_bytes()] == [Path("router/batchicl_examples.json")]
    assert WRONG_ROW not in model.predictor_.task.without({(TEXTS[9],)}).places.values()


def test_a_save_without_names_has_its_rows_named_by_their_texts(model_folder, run):
    AutoBatchICL.from_pretrained(model_folder).fit(TEXTS, ONE_WRONG).save_pretrained("router")
    assert f"Check the row that reads {TEXTS[9]!r}: it is labelled 'login'" in run("quality", "--model=router")


def test_a_rows_name_has_no_folder_and_no_missing_number():
    record = {"row": 4, "text": "hello", "random": True, "filename": "mail/a.txt", "id": "24/7", "file": r"C:\x\in.csv"}
    assert name_row(record) == "row 4 of in.csv (filename a.txt, id 24/7)"
    assert name_row({"row": None, "text": "hello", "label": "a", "file": None}) == "the row that reads 'hello'"
    assert name_row({"row": "", "subject": "Hi", "body": "Help", "label": "a"}) == "the row that reads 'Hi / Help'"


@pytest.mark.parametrize(
    "cells", [{"text": "long " * 22_000}, {"random": "maybe"}, {"confirmed": "maybe"}, {"text": []}]
)
def test_an_error_names_a_row_as_the_page_does(cells):
    with pytest.raises(ValueError, match=r"ow 11 of in\.csv \(Ticket ID T9\)") as error:
        read(write_labels(LABELS, {9: cells}))
    assert "line 10" not in str(error.value).lower()


def test_a_row_with_no_number_and_no_text_is_named_by_its_line():
    with pytest.warns(UserWarning, match=r"no text \(line 10\)"):
        read(write_labels(LABELS, {9: {"row": None, "text": ""}}))


def test_a_confirmed_row_stays_quiet_until_it_is_relabelled(model_folder, run):
    labels = write_labels(ONE_WRONG[:42], {9: {"confirmed": True}})
    out = run("fit", "--examples", labels, "--model", model_folder, "--save=router")
    reason, command = ending(out)
    assert "Check" not in out and reason.startswith("No label is in doubt")
    assert command[:5] == ["predict", "--model", "router", "--input", "exports/in.csv"]
    assert "Check" not in run("quality", "--model=router")

    def add(label):
        pd.DataFrame({"text": [TEXTS[9], TEXTS[44]], "label": [label, LABELS[44]]}).to_csv("new.csv", index=False)
        return run("fit", "--model=router", "--add", "--examples=new.csv", "--save=router")

    out = add("login")
    assert "Check" not in out and "on the examples of router and new.csv." in out
    assert "Check row 2 of new.csv" in add("shipping")


@pytest.mark.parametrize(("mark", "count"), [("TRUE", 1), ("WAHR", 1), ("x", 1), (1, 1), ("FALSE", 0), ("", 0)])
def test_confirmed_is_read_as_a_spreadsheet_spells_it(mark, count):
    assert len(read(write_labels(LABELS, {9: {"Confirmed": mark}}, "labels.csv")).confirmed) == count


def test_added_rows_leave_the_earlier_ones_their_names_and_an_open_row_confirms_nothing():
    task = read(write_labels(ONE_WRONG[:12]))
    more = write_labels([None] * 12 + [*LABELS[12:14], LABELS[12]], {9: {"confirmed": True, "row": 99}}, "more.jsonl")
    task = read_corrections(read_labelled(more), task, ColumnChoice())
    assert len(task.places) == 15 and WRONG_ROW in task.places.values() and not task.confirmed


def test_a_doubt_in_a_text_with_decomposed_accents_has_its_row_and_can_be_confirmed():
    texts, spans = tagged(30)
    texts[4] += unicodedata.normalize("NFD", " café")
    spans[4].pop(0)

    def places(changes):
        model = wrap(aggregator="auto").fit_task(read(write_labels(spans, changes, texts=texts)))
        return {each.place for each in analysis.quality(model).suspects}

    assert places({}) == {"row 6 of in.csv (Ticket ID T4)"}
    assert places({4: {"confirmed": True}}) == set()


def test_too_early_to_tell_leads_to_more_labels_and_the_counts_are_explained(model_folder, run):
    picked = {at: {"random": False} for at in range(10)}
    out = run("fit", "--examples", write_labels(LABELS[:16], picked), "--model", model_folder, "--save=router")
    assert "It learned from 16 examples, and is judged on 6. That leaves out 10 picked" in out
    reason, command = ending(out)
    assert reason.startswith("There are too few labels") and command[:2] == ["label", "exports/in.csv"]
    for flags, rows in (([], "YOUR_FILE"), (["--unlabelled=exports/in.csv"], "exports/in.csv")):
        reason, command = ending(run("quality", "--model=router", *flags))
        assert reason.startswith("There are too few labels") and rows in reason
        assert command == ["label", rows, "--model", "router", "--output", "labels_2.jsonl"]


def test_nobody_is_sent_to_label_a_file_that_has_no_rows_left(model_folder, run):
    pd.DataFrame({"text": TEXTS[:9] * 2}).to_csv("exports/in.csv", index=False)
    labels = write_labels(LABELS[:9], {at: {"random": False} for at in range(6)})
    reason, command = ending(run("fit", "--examples", labels, "--model", model_folder, "--save=router"))
    assert "No row of exports/in.csv is left to label" in reason and command[:3] == ["predict", "--model", "router"]


def test_a_doubt_in_a_sheet_is_followed_by_another_fit_and_not_by_more_rows(model_folder, run):
    labels = write_labels(ONE_WRONG, name="labels.csv")
    reason, command = ending(run("quality", "--examples", labels, "--model", model_folder))
    assert "confirm them in labels.csv" in reason and command[0] == "fit" and str(model_folder) in command


def test_each_row_is_listed_once_and_a_list_says_that_it_is_cut():
    doubts = [
        Suspect(row, f"text {row}", None, f"class {rank}", 0.99 - rank / 50, f"row {row}", None)
        for rank in range(4)
        for row in range(7)
    ]
    report = analysis.quality(wrap(aggregator="reader").fit(*coded(9)))
    report = replace(report, suspects=doubts, confusions=[("a", n, 1) for n in range(8)])
    checks = [line for line in str(report).splitlines() if line.startswith("Check")]
    assert [line.split(",")[0] for line in checks] == [f"Check row {row}" for row in range(5)]
    assert checks[0].index("class 0") < checks[0].index("class 1") and checks[0].endswith("; and 1 more.")
    assert "5 of the 7 rows to check" in str(report) and "'a' as 4 (1); and 3 more." in str(report)
    report.save("report.html")
    page = Path("report.html").read_text()
    assert page.count("<li>") == page.count("class 3") == 7


def test_equal_words_are_told_apart_by_their_neighbours():
    text = "From Oslo we flew to Bergen and back to Oslo."
    contexts = [_context(text, start, start + 4) for start in (5, 40, 0)]
    assert contexts == ["From [Oslo] we flew to", "and back to [Oslo].", None]
    suspect = Suspect(0, text, None, "city", 0.9, "row 2", "Oslo", contexts[1])
    assert suspect.reason == "'Oslo' in 'and back to [Oslo].' seems to lack the label 'city'"


def test_a_missing_and_an_extra_label_are_found():
    texts, labels = coded_sets(64)
    labels[3], labels[9] = ["billing"], ["billing", "shipping"]
    suspects = analysis.quality(wrap(aggregator="auto").fit(texts, labels)).suspects
    assert {(each.example, each.label, each.likelier) for each in suspects} == {
        (3, None, "login"),
        (9, "shipping", None),
    }


def test_a_doubted_span_is_shown_by_its_words_once():
    texts, spans = tagged(30)
    city = spans[4].pop(0)
    (suspect,) = analysis.quality(wrap(aggregator="auto").fit(texts, spans)).suspects
    assert (suspect.example, suspect.words, suspect.likelier) == (4, texts[4][city["start"] : city["end"]], "city")


@pytest.mark.parametrize(("count", "rare", "stops"), [(90, 0, True), (90, 3, False), (18, 0, False)])
def test_it_says_to_stop_only_on_evidence(count, rare, stops):
    texts, labels = coded(count)
    model = wrap(aggregator="reader:zero_shot").fit(texts + ["zzz 1", "q zzz", "zzz zzz"][:rare], labels + ["z"] * rare)
    assert ("add little" in str(analysis.quality(model))) == stops
