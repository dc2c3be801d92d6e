"""Checks are never lost or misread, on their way from a sheet or the page to a summary."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from checking import answer, fill_in, given_to_estimator, open_checks, read_sheet, run, summarise
from numpy.testing import assert_allclose
from tiny import coded

from batchicl import AutoBatchICL
from batchicl.app.cli.main import main
from batchicl.app.summaries.checking.checks import draw_order, key_as_written

CLASSES = ["bank", "home", "work"]
# Every fourth text gets a guard in a CSV file that we write.
TEXTS = [f"{'@user ' * (row % 4 == 0)}ticket number {row}" for row in range(900)]
LABEL_OF = {text: CLASSES[row % 3] for row, text in enumerate(TEXTS)}
JANUARY, FEBRUARY = TEXTS[:100], TEXTS[100:500]
STUDENT = str(Path(__file__).parents[2] / "format_4/student")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("jan.csv", JANUARY)
    write("feb.csv", FEBRUARY)


def write(name, texts, label_of=LABEL_OF):
    table = pd.DataFrame({"text": texts, "prediction": [label_of[text] for text in texts]})
    table.assign(team=np.arange(len(texts)) % 2).to_csv(name, index=False)


def check(source, output, count=50, label_of=LABEL_OF):
    run("suggest", source, "--check", f"--count={count}", "--output", output)
    fill_in(output, label_of)
    return read_sheet(output)


def checks_of(*words):
    return given_to_estimator(*words)[1]


def notes_of(checks):
    return " ".join(checks.notes)


def assert_are_true(checks, texts, count):
    assert checks.labels == {row: LABEL_OF[texts[row]] for row in checks.labels} and len(checks.labels) == count


@pytest.mark.parametrize("way", ["files", "by team", "predicted", "pasted", "pasted, with no sources"])
def test_all_checks_count_and_keep_their_frames_however_the_files_are_joined(way):
    check("jan.csv", "j.csv"), check("feb.csv", "f.csv")
    texts, inputs = JANUARY + FEBRUARY, ["jan.csv", "feb.csv", *["--by=team"] * (way == "by team")]
    if way == "predicted":
        run("predict", "--model", STUDENT, "--input", "jan.csv", "feb.csv", "--output", "all.csv")
        read_sheet("all.csv").sort_values("text").to_csv("all.csv", index=False)
        texts = [text.removeprefix("'") for text in read_sheet("all.csv")["text"]]
        inputs = ["all.csv", "--prediction-column=prediction"]
    elif way.startswith("pasted"):
        write("all.csv", texts := sorted(texts))
        inputs = ["all.csv"]
    if way in ("predicted", "pasted, with no sources"):
        Path("jan.csv").unlink(), Path("feb.csv").unlink()
    checks = checks_of(*inputs, "--checked", "j.csv", "f.csv")
    assert_are_true(checks, texts, 100)
    if way == "pasted, with no sources":
        (note,) = checks.notes
        assert checks.frames is None and "Nothing tells which rows of all.csv came from feb.csv, jan.csv" in note
    else:
        assert checks.frames.tolist() == pd.factorize(np.isin(texts, JANUARY))[0].tolist() and not checks.notes


def test_a_text_that_two_files_share_counts_only_where_it_was_drawn():
    shared = check("jan.csv", "j.csv")["text"].str.removeprefix("'").tolist()
    write("feb.csv", FEBRUARY + shared)
    check("feb.csv", "f.csv", 20)
    assert len(checks_of("jan.csv", "feb.csv", "--checked", "j.csv", "f.csv").labels) == 70


def test_one_file_of_checks_may_serve_two_inputs_and_an_unchecked_input_is_named():
    check("jan.csv", "c.csv")
    checks = checks_of("jan.csv", "feb.csv", "--checked", "c.csv")
    assert checks.notes == ("400 of the 400 rows of feb.csv are from no file that was checked.",)
    check("feb.csv", "c.csv")
    assert_are_true(checks_of("jan.csv", "feb.csv", "--checked", "c.csv"), TEXTS, 100)


@pytest.mark.parametrize("at", [0, 2, 48])
@pytest.mark.parametrize("change", ["deleted", "cleared", "retyped"])
@pytest.mark.parametrize("changed", ["c.csv", "feb.csv"])
def test_a_deleted_or_retyped_row_costs_one_check_and_is_named(changed, change, at):
    number = int(check("feb.csv", "c.csv")["row"][at])
    table = read_sheet(changed)
    row = at if changed == "c.csv" else number - 2
    if change == "deleted":
        table = table.drop(row)
    else:
        table.loc[row, "text" if change == "retyped" else table.columns] = "other words" * (change == "retyped")
    table.to_csv(changed, index=False)
    checks = checks_of("feb.csv", "--checked", "c.csv")
    assert len(checks.labels) == 49 and f"row {number} of feb.csv" in checks.notes[0]


@pytest.mark.parametrize("texts", [TEXTS, TEXTS[::-1], sorted(TEXTS)], ids=["after", "before", "among"])
def test_rows_that_are_added_to_the_input_cost_no_check(texts):
    check("jan.csv", "c.csv")
    write("jan.csv", texts)
    checks = checks_of("jan.csv", "--checked", "c.csv")
    assert_are_true(checks, texts, 50)
    assert "new in the input" in notes_of(checks)


def test_a_filtered_input_keeps_the_checks_of_its_rows():
    drawn = set(check("feb.csv", "c.csv", 100)["text"].str.removeprefix("'"))
    write("part.csv", FEBRUARY[::10])
    assert_are_true(checks_of("part.csv", "--checked", "c.csv"), FEBRUARY[::10], len(drawn & {*FEBRUARY[::10]}))


def test_a_sheet_that_is_still_being_filled_in_counts_so_far_though_a_text_recurs():
    write("jan.csv", JANUARY + JANUARY[:1] * 30)
    run("suggest", "jan.csv", "--check", "--count=60", "--output=c.csv")
    fill_in("c.csv", LABEL_OF, blank=range(20, 60))
    checks = checks_of("jan.csv", "--checked", "c.csv")
    assert len({(JANUARY + JANUARY[:1] * 30)[row] for row in checks.labels}) == 20 and not checks.notes


def test_a_pruned_sheet_and_the_checks_of_another_file_are_no_sample(capsys):
    sheet = check("feb.csv", "c.csv")
    sheet[sheet["label"] != "home"].to_csv("pruned.csv", index=False)
    write("other.csv", [*TEXTS[500:], *sheet["text"].str.removeprefix("'")[:3]])
    assert main(["summarise", "feb.csv", "--checked", "pruned.csv"]) == 2
    assert "no random sample" in capsys.readouterr().err
    assert main(["summarise", "other.csv", "--checked", "c.csv"]) == 2
    assert "has 3 of their 50 texts" in capsys.readouterr().err


def test_common_texts_do_not_make_one_months_checks_count_for_another(capsys):
    common = check("jan.csv", "c.csv")["text"].str.removeprefix("'")[:15].tolist()
    write("feb.csv", FEBRUARY + common * 5)
    assert main(["summarise", "feb.csv", "--checked", "c.csv"]) == 2
    assert "has 15 of their 50 texts" in capsys.readouterr().err


def test_checks_that_disagree_are_reported_and_left_out_unless_a_majority_decides():
    sheet = check("feb.csv", "ann.csv")
    sheet.to_csv("cy.csv", index=False)
    sheet.loc[:14, "label"] = sheet["label"][:15].map({"bank": "home", "home": "work", "work": "bank"})
    sheet.to_csv("bob.csv", index=False)
    first, second = (
        checks_of("feb.csv", "--checked", *names) for names in (["ann.csv", "bob.csv"], ["bob.csv", "ann.csv"])
    )
    assert first == second and len(first.labels) == 35
    assert f"disagree, and are left out: row {min(map(int, sheet['row'][:15]))} of feb.csv is" in notes_of(first)
    majority = checks_of("feb.csv", "--checked", "bob.csv", "./bob.csv", "ann.csv", "cy.csv")
    assert_are_true(majority, FEBRUARY, 50)
    assert "the majority decides" in notes_of(majority)


def test_a_label_that_is_no_class_is_reported_and_gets_a_share_only_if_it_is_meant():
    sheet = check("feb.csv", "c.csv")
    sheet.loc[3:6, "label"] = ["hoem", "?", "Home ", "none"]
    sheet.to_csv("c.csv", index=False)
    checks = checks_of("feb.csv", "--checked", "c.csv")
    assert len(checks.labels) == 48 and set(checks.labels.values()) == {*CLASSES, None}
    assert f"'hoem' is no class of the model, so its checks are left out: row {sheet['row'][3]} of" in notes_of(checks)
    assert "The nearest class is 'home'" in notes_of(checks) and "'?' is no class" in notes_of(checks)
    assert "hoem" in checks_of("feb.csv", "--checked", "c.csv", "--new-class=hoem").labels.values()


def test_a_class_that_was_added_on_the_page_gets_its_share():
    session = open_checks("feb.csv", "--output=c.jsonl")
    answer(session, 20, LABEL_OF)
    answer(session, 1, dict.fromkeys(TEXTS, "theft"))
    assert "theft" in summarise("feb.csv", "--checked", "c.jsonl").shares["label"].tolist()
    Path("c.classes.json").unlink()
    assert "theft" in checks_of("feb.csv", "--checked", "c.jsonl").labels.values()


def renamed(old, new):
    return {text: new if label == old else label for text, label in LABEL_OF.items()}


@pytest.mark.parametrize("names", [("home", "home"), ("house", "house"), ("home", "house")])
def test_a_rename_on_the_page_is_followed_whichever_name_the_answers_have(names):
    answer(open_checks("jan.csv", "--output=j.jsonl"), 30, LABEL_OF | dict.fromkeys(TEXTS[::7]))
    session = open_checks("feb.csv", "--output=f.jsonl")
    answer(session, 30, LABEL_OF)
    session.rename("home", "flat"), session.rename("flat", "house")
    session.rename("bank", "work"), session.undo()
    write("jan.csv", JANUARY, renamed("home", names[0]))
    write("feb.csv", FEBRUARY, renamed("home", names[1]))
    answers, checks = given_to_estimator("jan.csv", "feb.csv", "--checked", "j.jsonl", "f.jsonl")
    assert set(answers["prediction"]) == {"bank", "work", names[1]} and not checks.added_since
    assert len(checks.labels) == 60 and f"one class, shown as {names[1]!r}" in notes_of(checks)
    assert all(label in (None, answers["prediction"][row]) for row, label in checks.labels.items())


def test_a_merge_on_the_page_merges_a_models_answers_too():
    texts, labels = coded(90, 100)
    pd.DataFrame({"text": texts}).to_csv("in.csv", index=False)
    session = open_checks("in.csv", "--model", STUDENT, "--output=c.jsonl")
    answer(session, 30, dict(zip(texts, labels, strict=True)))
    before = summarise("in.csv", "--model", STUDENT).shares.set_index("label")["count"]
    session.rename("login", "billing")
    after = summarise("in.csv", "--model", STUDENT, "--checked", "c.jsonl").shares.set_index("label")["count"]
    assert after["billing"] == before["billing"] + before["login"] and "login" not in after


def test_a_rename_in_a_spreadsheet_is_noticed():
    check("jan.csv", "j.csv"), check("feb.csv", "f.csv", label_of=renamed("home", "flat"))
    (note,) = checks_of("jan.csv", "feb.csv", "--checked", "j.csv", "f.csv").notes
    assert note.startswith("'flat' is no class of the model") and "No check beside it has 'home'" in note


NONE_FOR_WORK = renamed("work", None)


def as_earlier_version(path):
    records = [json.loads(line) for line in Path(path).read_text().splitlines()]
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records if record.pop("known_classes")))
    classes = Path(path).with_suffix(".classes.json")
    classes.write_text(json.dumps({"by_key": json.loads(classes.read_text())["by_key"]}))


@pytest.mark.parametrize("is_earlier", [False, True])
def test_the_page_offers_none_again_once_a_class_is_added_and_keeps_it_until_then(is_earlier):
    write("feb.csv", FEBRUARY, renamed("work", "home"))
    answer(open_checks("feb.csv", "--output=c.jsonl"), 30, NONE_FOR_WORK)
    if is_earlier:
        as_earlier_version("c.jsonl")
    words = "feb.csv", "--checked", "c.jsonl"
    assert not checks_of(*words).added_since
    write("feb.csv", FEBRUARY)
    older = checks_of(*words)
    nones = [row for row, label in older.labels.items() if label is None]
    assert older.added_since == dict.fromkeys(nones, ("work",)) and "older than 'work'" in notes_of(older)

    session = open_checks(*shlex.split(summarise(*words).next_step.splitlines()[0])[2:])
    assert session.state()["item"]["is_older"] and checks_of(*words) == older
    session.answer(session.state()["item"]["key"], status="skipped")
    answer(session, 1, LABEL_OF), session.undo()
    assert checks_of(*words) == older
    answer(session, 1, NONE_FOR_WORK), answer(session, len(nones) - 2, LABEL_OF)
    newer = checks_of(*words)
    assert len(newer.added_since) == 1 and list(newer.labels.values()).count(None) == 2 and len(newer.labels) == 30
    assert not session.state()["item"]["is_older"]


@pytest.mark.parametrize("is_earlier", [False, True])
def test_a_sheet_offers_none_again_once_a_class_is_added_and_keeps_it_until_then(is_earlier):
    write("feb.csv", FEBRUARY, renamed("work", "home"))
    sheet = check("feb.csv", "c.csv", 30, NONE_FOR_WORK)
    if is_earlier:
        sheet.drop(columns="known_classes").to_csv("c.csv", index=False)
    write("feb.csv", FEBRUARY)
    older = checks_of("feb.csv", "--checked", "c.csv")
    for _ in range(2):
        run(*shlex.split(summarise("feb.csv", "--checked", "c.csv").next_step.splitlines()[0])[1:])
    sheet = read_sheet("c.csv")
    assert len(sheet) == 30 + len(older.added_since) > 33 and checks_of("feb.csv", "--checked", "c.csv") == older
    sheet.loc[30:, "label"] = "work"
    sheet.loc[30, "label"] = "bank"
    sheet.loc[31, ["label", "status"]] = "", "none fits"
    sheet.sort_values("label").to_csv("c.csv", index=False)
    newer = checks_of("feb.csv", "--checked", "c.csv")
    assert len(newer.labels) == 30 and list(newer.labels.values()).count(None) == 1
    assert not newer.added_since and not newer.notes


def test_checks_that_an_earlier_version_drew_from_guarded_texts_all_count():
    guarded = ["'" * text.startswith("@") + text for text in FEBRUARY]
    pd.DataFrame({"text": guarded, "prediction": CLASSES * 133 + ["bank"]}).to_csv("out.csv", index=False)
    rows = draw_order(np.array([key_as_written((text,)) for text in guarded], np.uint64))[:50].tolist()
    sheet = {"row": [row + 2 for row in rows], "text": [guarded[row] for row in rows], "label": "bank"}
    pd.DataFrame(sheet | {"random": True, "file": "out.csv", "drawn": "check"}).to_json(
        "c.jsonl", orient="records", lines=True
    )
    checks = checks_of("out.csv", "--checked", "c.jsonl")
    assert set(checks.labels) == set(rows) and not checks.notes


def test_the_encoding_of_the_input_is_not_applied_to_the_checks():
    texts = [f"žluťoučký kůň {row}" for row in range(40)]
    pd.DataFrame({"text": texts, "prediction": "bank"}).to_csv("in.csv", index=False, encoding="cp1250")
    answer(open_checks("in.csv", "--encoding=cp1250", "--output=c.jsonl"), 10, dict.fromkeys(texts, "bank"))
    assert len(checks_of("in.csv", "--encoding=cp1250", "--checked", "c.jsonl").labels) == 10


def test_the_page_has_a_share_for_none_and_warns_of_many_skips():
    session = open_checks("feb.csv", "--output=c.jsonl")
    answer(session, 6, LABEL_OF), answer(session, 2, dict.fromkeys(TEXTS))
    share, low, high = session.state()["share_of_none"]
    assert low < share == pytest.approx(0.25, abs=0.05) and share < high
    warnings = []
    for _ in range(3):
        session.answer(session.state()["item"]["key"], status="skipped")
        warnings.append(session.state()["warning"])
    assert warnings[:2] == ["", ""] and "skipped 3 of 11" in warnings[2]


@pytest.fixture
def files(model_folder):
    texts, labels = coded(90, 100)
    texts, labels = texts + texts[:1] * 30, labels + labels[:1] * 30
    days = [f"{day % 28 + 1} {'Jan' if day % 2 else 'Mar'} 2026" for day in range(120)]
    pd.DataFrame({"created": days, "text": texts}).to_csv("in.csv", index=False)
    AutoBatchICL.from_pretrained(model_folder).fit(*coded(9)).save_pretrained("m")
    return dict(zip(texts, labels, strict=True))


def test_checks_from_a_sheet_correct_a_model_and_its_earlier_output(files, capsys):
    for _ in range(2):
        run("suggest", "in.csv", "--model", "m", "--check", "--count", "15", "--output", "c.csv")
    assert set(pd.read_csv("c.csv")["drawn"]) == {"check"} and pd.read_csv("c.csv")["text"].nunique() == 30
    fill_in("c.csv", files)
    flags = ["--checked", "c.csv", "--by", "Created"]
    first = summarise("in.csv", "--model", "m", *flags).shares
    assert first["group"].tolist() == ["2026-01"] * 3 + ["2026-03"] * 3
    assert_allclose(first["share"], [0.5, 0.25, 0.25] * 2, atol=0.05)

    run("predict", "--model", "m", "--input", "in.csv", "--output", "out.csv")
    assert "Answers: billing 60, " in capsys.readouterr().err
    pd.read_csv("out.csv").sort_values("text").to_csv("out.csv", sep=";", decimal=",", index=False)
    assert_allclose(summarise("out.csv", *flags).shares["share"], first["share"], atol=0.05)


def test_earlier_answers_and_a_student_are_summarised_without_torch():
    check("jan.csv", "c.csv")
    script = (
        "import sys; from batchicl.app.cli.main import main; "
        "assert main(['summarise', 'jan.csv', '--checked', 'c.csv']) == 0; "
        "assert main(['summarise', 'jan.csv', '--checked', 'c.csv', '--model', sys.argv[1]]) == 0; "
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script, STUDENT], check=False).returncode == 0


def test_commands_refuse_what_is_no_random_sample(files, capsys):
    command = ["summarise", "in.csv", "--model", "m"]
    run(*command)
    assert "batchicl label in.csv --model m --check" in capsys.readouterr().out
    run("suggest", "in.csv", "--model", "m", "--output", "picked.csv")
    fill_in("picked.csv", files)
    run("suggest", "in.csv", "--check", "--count", "20", "--output", "c.csv")
    fill_in("c.csv", files, blank=range(2, 15))
    for words, reason in (
        ([*command, "--checked", "picked.csv"], "not drawn for checking"),
        ([*command, "--checked", "c.csv"], "have no answer"),
        (["suggest", "in.csv", "--check", "--output", "picked.csv"], "kept apart"),
        ([*command, "--report", "in.csv"], "would overwrite"),
    ):
        assert main(words) == 2 and reason in capsys.readouterr().err


def test_a_row_that_was_typed_under_the_checks_is_named(capsys):
    sheet = check("jan.csv", "c.csv", count=10)
    pd.concat([sheet, pd.DataFrame({"text": ["my own"], "label": ["bank"]})]).to_csv("c.csv", index=False)
    assert main(["summarise", "jan.csv", "--checked", "c.csv"]) == 2
    assert "not drawn for checking (the row that reads 'my own')" in capsys.readouterr().err
