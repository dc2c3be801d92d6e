"""What is behind the labelling page: its file, its history and its routes."""

import json
import mimetypes
import shlex
from unittest import mock

import pandas as pd
import pytest
from fastapi.testclient import TestClient
from page import open_session, records
from tiny import coded, coded_sets, tagged, wrap

from batchicl import analysis
from batchicl.cli import main
from batchicl.cli.labelling.app import application
from batchicl.data.examples import ColumnChoice, read_examples
from batchicl.data.reading import read_labelled
from batchicl.task.spec import TaskSpec

TEXTS, LABELS = coded(45)


@pytest.fixture
def folder(tmp_path):
    pd.DataFrame({"Ticket ID": [f"T{n}" for n in range(45)], "text": TEXTS}).to_csv(tmp_path / "in.csv", index=False)
    return tmp_path


def client(folder, *classes, **flags):
    web = TestClient(application(open_session(folder, classes, **flags), "secret"), base_url="http://localhost/secret/")
    web.item = lambda: web.get("state").json()["item"]
    web.answer = lambda **given: web.post("answer", json={"key": web.item()["key"], **given})
    return web


def edit(folder, change):
    (folder / "labels.jsonl").write_text("".join(json.dumps(record) + "\n" for record in change(records(folder))))


def test_edits_from_outside_are_taken_in_and_outlast_answers_and_undos(folder):
    web = client(folder)
    web.answer(label="a"), web.answer(label="b"), web.answer(label="a")
    edit(folder, lambda rows: [rows[0] | {"label": "mended"}, rows[1] | {"label": "also"}, rows[2] | {"note": "mine"}])
    assert "from outside" in web.get("state").json()["notice"]
    web.answer(label="Mended")
    assert [(row["label"], row["note"]) for row in records(folder)][::2] == [("mended", None), ("a", "mine")]
    assert records(folder)[3]["label"] == "mended"
    messages = [web.post("undo", json={}).json()["message"] for _ in range(3)]
    assert "changed in the file" in messages[2]
    assert [(row["label"], row["note"]) for row in records(folder)] == [
        ("mended", None),
        ("also", None),
        (None, "mine"),
    ]


@pytest.mark.parametrize("damage", ['{"row": 2, "te', ""])
def test_a_file_that_cannot_be_read_is_never_overwritten(folder, damage):
    web = client(folder)
    web.answer(label="a")
    (folder / "labels.jsonl").write_text(damage)
    assert web.answer(label="b").status_code == 422 and "Nothing is saved" in web.get("state").json()["problem"]
    assert (folder / "labels.jsonl").read_text() == damage


def test_a_second_tab_doubles_no_answer_and_a_merge_can_be_undone(folder):
    web = client(folder, "Billing")
    key = web.item()["key"]
    web.answer(label="x"), web.post("answer", json={"key": key, "label": " billing"}), web.answer(label="x")
    web.post("rename", json={"old": "x", "new": "BILLING"})
    assert [row["label"] for row in records(folder)] == ["Billing", "Billing"]
    classes = web.post("undo", json={}).json()["classes"]
    assert classes == [{"name": "Billing", "key": 1, "count": 1}, {"name": "x", "key": 2, "count": 1}]
    assert web.answer(label=" ").status_code == web.answer(label=["a"]).status_code == 422


def test_open_rows_come_first_and_the_kind_outlasts_empty_answers(folder):
    open_row = {"row": 7, "text": TEXTS[5], "label": None, "random": False}
    (folder / "labels.jsonl").write_text(json.dumps(open_row))
    client(folder, kind="spans").answer(status="none fits")
    assert records(folder)[0].items() >= (open_row | {"label": []}).items()
    assert client(folder).get("state").json()["kind"] == "spans"


def test_a_row_is_named_as_a_spreadsheet_shows_it_and_its_text_is_never_altered(folder):
    pd.DataFrame({"ID": ["A7", "B8"], "text": ["Hi,\n\nhelp", "'- my card"]}).to_csv(folder / "in.csv", index=False)
    web = client(folder)
    messages = {web.answer(label="a").json()["message"] for _ in range(2)}
    assert messages == {"Saved: row 2 of in.csv (ID A7): a.", "Saved: row 3 of in.csv (ID B8): a."}
    assert client(folder).item() is None and "'- my card" in [row["text"] for row in records(folder)]


def test_a_text_column_may_have_the_title_of_one_of_ours(folder):
    pd.DataFrame({"subject": TEXTS, "status": "open"}).to_csv(folder / "in.csv", index=False)
    client(folder, text_column=["subject", "status"]).answer(status="skipped")
    web = client(folder)
    web.answer(label="a"), web.answer(label="b")
    task = read_examples(read_labelled(folder / "labels.jsonl"), TaskSpec(), ColumnChoice())
    assert (len(records(folder)), task.texts[0][1], task.spec.columns) == (3, "open", ["subject", "status"])


def test_only_its_user_can_read_the_page_and_the_labels(folder):
    (folder / "in.csv").chmod(0o600)
    web = client(folder)
    for path in ("/state", "/wrong/state", "/wrong/", "/"):
        assert web.get(f"http://localhost{path}").status_code == 403
    assert web.post("http://localhost/wrong/undo", json={}).status_code == 403
    web.answer(label="a")
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    with mock.patch.dict(mimetypes.types_map, {".js": "text/plain"}):
        assert web.get("page.js").headers["content-type"].startswith("text/javascript")


def test_the_report_names_the_row_the_model_and_the_next_command(folder, model_folder, capsys):
    web, label_of = client(folder), dict(zip(TEXTS, LABELS, strict=True)) | {TEXTS[9]: "login"}
    while item := web.item():
        web.answer(label=label_of[item["fields"][0][1]])
    flags = [f"--examples={folder}/labels.jsonl", f"--model={model_folder}", f"--report={folder}/report.html"]
    assert main(["quality", *flags]) == 0
    out, page = capsys.readouterr().out, (folder / "report.html").read_text()
    files = [f"{folder}/in.csv", "--model", str(model_folder), "--output", f"{folder}/labels.jsonl"]
    command = shlex.join(["batchicl", "label", *files])
    for part in ("row 11 of in.csv (Ticket ID T9)", str(model_folder), "Recall: ", command):
        assert part in out and part in page
    assert out.endswith(f"{command}\n")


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
