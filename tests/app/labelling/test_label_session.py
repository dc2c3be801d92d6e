"""What is behind the labelling page: its file, its history and its routes."""

import json
import mimetypes
from unittest import mock

import pandas as pd
import pytest
from fastapi.testclient import TestClient
from page import open_session, records
from tiny import coded, wrap

from batchicl.app.labelling.learning import BackgroundLearner
from batchicl.app.labelling.routes import application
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


def test_a_text_that_no_model_could_read_can_only_be_skipped(folder):
    pd.DataFrame({"text": ["word " * 25_000]}).to_csv(folder / "in.csv", index=False)
    web = client(folder)
    assert "125,000 characters" in web.item()["refusal"] and web.answer(label="a").status_code == 422
    assert web.answer(status="skipped").status_code == 200


def test_a_mended_file_ends_its_error_and_wakes_the_model(folder):
    web = client(folder)
    version = web.answer(label="a").json()["version"]
    whole = (folder / "labels.jsonl").read_text()
    for content, has_problem in (("{", True), (whole, False)):
        (folder / "labels.jsonl").write_text(content)
        state = web.get("state").json()
        assert bool(state["problem"]) == has_problem
    assert state["version"] > version and state["notice"]


def test_undo_takes_back_the_last_span_and_no_other_rows_answer(folder):
    session = open_session(folder, ["x"], kind="spans")
    spans = [{"start": at, "end": at + 1, "label": "x"} for at in range(4)]
    session.answer(session.desk.shown, spans[:1])
    key, saved = session.desk.shown, records(folder)
    for count in range(1, 5):
        session.mark(key, spans[:count])
    session.undo()
    assert (session.desk.shown, session.marks_of(key), records(folder)) == (key, spans[:3], saved)
    with pytest.raises(ValueError, match="Some text has the class x"):
        session.delete("x")


def test_a_topic_may_get_two_labels_and_deleting_a_class_removes_its_unsaved_marks(folder):
    session = open_session(folder, ["a"], kind="multi_label")
    session.name_topic(0, list(session.file.rows)[1:3], "A; b")
    assert [row["label"] for row in records(folder)] == [["a", "b"]] * 2
    session.mark(key := session.desk.shown, [{"label": "a"}, {"label": "typo"}])
    session.delete("typo")
    assert session.marks_of(key) == [{"label": "a"}] and session.classes.names == ["a", "b"]


def test_the_page_shows_a_rows_strongest_doubt_also_with_decomposed_accents(folder):
    texts = [f"Jose\N{COMBINING ACUTE ACCENT} {text}" for text in TEXTS[:2]]
    pd.DataFrame({"text": texts}).to_csv(folder / "in.csv", index=False)
    session = open_session(folder, kind="multi_label")
    session.answer(session.desk.shown, ["a"]), session.answer(session.desk.shown, ["b"])
    found = mock.Mock(rows=0, suspects=[mock.Mock(example=0, reason=reason) for reason in ("strong", "weak")])
    model = wrap(aggregator="auto")
    with mock.patch("batchicl.app.labelling.quality.quality", return_value=found):
        BackgroundLearner(session, lambda: model, None)._learn(model)
    assert list(session.state()["doubts"].values()) == ["strong"]
