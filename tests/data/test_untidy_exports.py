"""Further header rows, nested fields, tags parted by spaces, and markers for a missing label."""

import csv
import io
import json
from itertools import product
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from batchicl.app.cli.inputs import InputFiles
from batchicl.app.cli.main import build_parser, main
from batchicl.data.reading import read_table
from batchicl.data.tasks import TaskData

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*further header")
STUDENT = str(Path(__file__).parents[1] / "format_4/student")
EXAMPLES = {"Charged twice": "billing", "No password": "login", "Wrong invoice": "billing", "Locked out": "login"}
ANSWERS = [[str(1100 + n), f"03/1{n}/2025 10:02:11 AM", *pair] for n, pair in enumerate(EXAMPLES.items())]
TITLES = ["Respondent ID", "Start Date", "What went wrong?", "Area"]
NAMED = ["--text-column=What went wrong?", "--label-column=Area"]
PARTS = [
    [*TITLES, "Rate us", "", "Rate them", ""],
    ["", "", "Open-Ended Response", "Response", "Price", "Other", "Speed", "Other"],
]
SURVEYS = {
    "whole questions": [TITLES, ["", "", "Open-Ended Response", "Response"], *ANSWERS],
    "parts": [*PARTS, *([*row, "good", "quite bad", "1", "2"] for row in ANSWERS)],
    "only parts": [[*TITLES[:2], "Tell us", ""], ["", "", *TITLES[2:]], *ANSWERS],
    "long titles": [["id", "date", *TITLES[2:]], ["Number", "When it came", "In your words", "Pick one"], *ANSWERS],
    "again": [TITLES, *ANSWERS[:2], TITLES, ANSWERS[2], TITLES, ANSWERS[3], TITLES],
    "again in capitals": [TITLES, *ANSWERS[:2], [f"\ufeff{TITLES[0]}", *map(str.upper, TITLES[1:])], *ANSWERS[2:]],
    "both rows again": [*PARTS, *ANSWERS[:2], *PARTS, *ANSWERS[2:]],
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def task_of(model_folder):
    def read(name, *flags):
        arguments = ["fit", f"--model={model_folder}", f"--examples={name}", *flags]
        return InputFiles.read(build_parser().parse_args(arguments)).task

    return read


def write(name, rows):
    rows = [[*row, *[""] * (len(rows[0]) - len(row))] for row in rows]
    if name.endswith(".xlsx"):
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append([cell or None for cell in row])
        book.save(name)
    else:
        with open(name, "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
    return name


def labelled(labels, title="label"):
    """The texts differ in words, since unlabelled ones that differ only in their numbers count once."""
    texts = map(
        " ".join,
        product(
            ["Late", "Broken", "Lost", "Wrong", "Unpaid"],
            ["parcel", "invoice", "card", "order", "screen", "key", "ticket", "refund"],
        ),
    )
    return write("a.csv", [["text", title], *([next(texts), label] for label in labels)])


def rows_in(name):
    with open(name, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
@pytest.mark.parametrize("layout", SURVEYS)
def test_a_further_header_is_no_example(task_of, layout, name):
    with pytest.warns(UserWarning, match=r"row \d+ as a further header|rows [\d, ]+ as further headers"):
        task = task_of(write(name, SURVEYS[layout]), *NAMED)
    assert dict(task.listed()) == EXAMPLES and not task.unlabelled


def test_a_second_header_is_found_in_any_order_of_the_columns(task_of):
    name = write("a.csv", [row[::-1] for row in SURVEYS["whole questions"]])
    assert dict(task_of(name, *NAMED).listed()) == EXAMPLES


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("layout", SURVEYS)
def test_an_output_keeps_a_further_header_and_a_summary_does_not_count_it(layout, copies, capsys):
    names = [write(f"{n}.csv", SURVEYS[layout]) for n in range(copies)]
    assert main(["predict", "--model", STUDENT, "--input", *names, NAMED[0], "--output=out.csv"]) == 0
    given, output = rows_in(names[0])[1:] * copies, rows_in("out.csv")[1:]
    assert [row[copies - 1 : -2] for row in output] == given
    assert [bool(row[-2]) for row in output] == [row[0].isdigit() for row in given]
    for inputs in ([*names, "--model", STUDENT], ["out.csv"]):
        assert main(["summarise", *inputs, NAMED[0]]) == 0
        assert f"for {4 * copies} rows" in capsys.readouterr().out


def test_the_parts_of_a_question_are_named_by_the_second_row():
    table = read_table(write("a.csv", SURVEYS["parts"]))
    assert table.columns == [*TITLES, "Rate us", "Rate us - Other", "Rate them", "Rate them - Other"]


@pytest.mark.parametrize(
    "rows",
    [
        [["id", "text", "label"], ["", "Added by hand", "a"], ["1", "b", "a"], ["2", "c", "b"]],
        [["id", "text", "score"], ["n/a", "First", "unknown"], ["1", "b", "3"], ["2", "c", "4"]],
        [["text", "label"], ["First", "unsure"], ["b", "0"], ["c", "1"]],
        [["text", "label"], ["First", "Response"], ["b", "Request"], ["c", "Response"]],
        [["text", "billing", "login"], ["Both", "billing", "login"], ["", "billing", "login"], ["c", "", "login"]],
        [["Feedback"], ["Good"], ["feedback"], ["Bad"]],
    ],
)
def test_an_odd_row_is_not_taken_for_a_header(rows):
    assert [row.cells for row in read_table(write("a.csv", rows)).rows()] == rows[1:]


def test_a_header_that_returns_in_another_order_is_refused():
    with pytest.raises(ValueError, match=r"Row 4 of a\.csv is the header again"):
        read_table(write("a.csv", [TITLES, *ANSWERS[:2], TITLES[::-1], ANSWERS[2][::-1]]))


def test_a_terminal_that_lacks_a_letter_still_gets_the_summary(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr("sys.stdout", terminal)
    assert main(["summarise", write("a.csv", [["text", "prediction"], ["One", "café"], ["Two", "tea"]])]) == 0
    assert rb"caf\xe9" in terminal.buffer.getvalue()


@pytest.fixture
def conversations():
    records = [
        {"id": n, "type": "chat", "source": {"subject": "Hi", "body": text}, "tags": [{"team.name": label}]}
        for n, (text, label) in enumerate(EXAMPLES.items())
    ]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    pd.DataFrame(records).to_parquet("a.parquet")
    return records


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_nested_fields_are_named_by_their_path(task_of, conversations, name):
    flags = ["--text-column=source.body", "--label-column=tags.0.team.name"]
    assert dict(task_of(name, *flags).listed()) == EXAMPLES
    assert set(task_of(name, "--text-column=Source.Subject", *flags).texts) == {("Hi", text) for text in EXAMPLES}


@pytest.mark.parametrize("inputs", [["a.jsonl"], ["a.parquet"], ["a.jsonl", "a.parquet"]])
def test_an_output_has_no_column_for_a_nested_field(conversations, inputs, capsys):
    command = ["predict", "--model", STUDENT, "--input", *inputs, "--text-column=source.body"]
    for output in ("out.jsonl", "out.parquet", "out.csv"):
        assert main([*command, "--output", output]) == 0
    answers = pd.read_json("out.jsonl", lines=True).drop(columns="file", errors="ignore")
    assert answers.drop(columns=["prediction", "confidence"]).to_dict("records") == conversations * len(inputs)
    assert answers["prediction"].notna().all()
    assert main(["summarise", "out.csv", "--text-column=source.body", "--by=tags.0.team.name"]) == 0
    assert "login" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [[], ["--text-column=source"], ["--text-column=body"], ["--text-column=source.bod"]])
def test_errors_point_to_the_nested_fields(conversations, flags, capsys):
    assert main(["predict", "--model", STUDENT, "--input=a.jsonl", *flags]) == 2
    assert "source.body" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("title", "cells"),
    [
        ("Tags", ["billing", "login", "billing login", "billing"]),
        ("label", ["billing", "login", "late", "billing login", "late  login", "late"]),
    ],
)
def test_known_labels_are_split_at_spaces(task_of, title, cells):
    listed = dict(task_of(labelled(cells, title)).listed())
    assert [set(listed[text]) for text, _ in rows_in("a.csv")[1:]] == [set(cell.split()) for cell in cells]


@pytest.mark.parametrize(
    ("title", "cells"),
    [
        ("label", ["science", "fiction", "science fiction", "science"]),
        ("label", ["a", "b", "a b", "b a", "a urgent", "a"]),
        ("Tags", ["billing urgent", "login urgent", "billing urgent"]),
    ],
)
def test_a_space_that_may_part_labels_is_asked_about(task_of, title, cells):
    with pytest.raises(ValueError, match=r"may be several.*--label-separator.*' '"):
        task_of(labelled(cells, title))
    assert set(task_of("a.csv", "--label-separator=none").classes) == set(cells)
    assert set(task_of("a.csv", "--label-separator= ").classes) == set(" ".join(cells).split())


@pytest.mark.parametrize(
    ("title", "cells"),
    [
        ("label", ["positive", "very positive", "negative", "very negative"]),
        ("label", ["spam", "not spam"]),
        ("label", ["credit", "card", "credit card", "exchange rate", "top up"]),
        ("Tags", ["bug", "feature request"]),
    ],
)
def test_names_with_spaces_stay_whole(task_of, title, cells):
    assert set(task_of(labelled(cells * 2, title)).classes) == set(cells)


@pytest.mark.parametrize(
    ("classes", "marker"),
    [("012", "-1"), ("01", "-1"), ("123", "-1.0"), ("ab", "-1"), ("01", "-100"), ("125", "99"), ("ab", "?")],
)
def test_a_likely_marker_is_asked_about_and_either_answer_holds(task_of, classes, marker):
    name = labelled([*classes * 2, *[marker] * 6])
    with pytest.raises(ValueError, match=r"may mean that a row has no label.*--missing-label"):
        task_of(name)
    task = task_of(name, "--missing-label", marker.removesuffix(".0"))
    assert (set(task.classes), len(task.unlabelled)) == (set(classes), 6)
    assert set(task_of(name, "--missing-label=none").classes) == {*classes, marker}


def test_a_marker_is_a_number_in_json_and_a_class_where_the_flags_name_it(task_of):
    labels = [0, 1, 2, -1] * 2
    Path("a.jsonl").write_text("\n".join(json.dumps({"text": f"t {n}", "label": y}) for n, y in enumerate(labels)))
    assert set(task_of("a.jsonl", "--missing-label", "-1").classes) == {0, 1, 2}
    assert set(task_of("a.jsonl", "--label-order", "-1", "0", "1", "2").classes) == {-1, 0, 1, 2}
    with pytest.warns(UserWarning, match="clear their label cells"):
        assert -1 in TaskData.load("a.jsonl").train.labels


@pytest.mark.parametrize("classes", [["-1", "0", "1"], ["NA", "EU", "APAC"]])
def test_a_possible_marker_is_a_class_with_a_warning(task_of, classes):
    with pytest.warns(UserWarning, match="It is read as a class.*--missing-label"):
        assert set(task_of(labelled(classes * 2)).classes) == set(classes)


@pytest.mark.parametrize(
    "classes", [["-1", "1"], ["-2", "-1", "0", "1", "2"], ["97", "98", "99"], ["+", "-", "0"], ["none", "mild", "bad"]]
)
def test_a_value_on_the_scale_of_the_others_is_a_class(task_of, classes):
    assert set(task_of(labelled(classes * 2)).classes) == set(classes)


def test_a_row_of_several_inputs_is_named_as_its_own_file_has_it(capsys):
    write("a.csv", [["id", "text"], ["1", "Charged twice"], ["2", ""]])
    Path("b.jsonl").write_text('{"text": ""}\n{"text": "Locked out"}\n')
    assert main(["predict", "--model", STUDENT, "--input", "a.csv", "b.jsonl", "--output=out.csv"]) == 0
    assert "got no prediction (row 3 of a.csv, line 1 of b.jsonl)." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("count", "said"), [(1, r"1 row that has no text \(row 6\)"), (2, r"2 rows that have no text \(rows 6, 7\)")]
)
def test_a_warning_counts_rows_in_the_singular_and_the_plural(task_of, count, said):
    with pytest.warns(UserWarning, match=said):
        task_of(write("a.csv", [["text", "label"], *EXAMPLES.items(), *[["", "login"]] * count]))


def test_naming_one_marker_leaves_the_others_in_doubt(task_of):
    name = labelled(["alarm", "weather", "-1", "?"] * 2)
    with pytest.raises(ValueError, match=r"the label '\?' \(rows 5, 9\)"):
        task_of(name, "--missing-label", "-1")
    assert set(task_of(name, "--missing-label", "-1", "--missing-label", "?").classes) == {"alarm", "weather"}
    assert set(task_of(name, "--missing-label", "-1", "--missing-label", "none").classes) == {"alarm", "weather", "?"}


def test_a_named_marker_in_a_list_is_not_asked_about_again(task_of):
    with pytest.warns(UserWarning, match="remove it from those lists"):
        task_of(labelled(["a", "b", "a;b", "a;?"] * 2), "--missing-label=?", "--label-separator=;")


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
@pytest.mark.parametrize("titles", [["text", "label"], ["text", "label", "note"]])
def test_a_header_that_recurs_in_another_order_is_refused(name, titles):
    rows = [[*pair, "seen"][: len(titles)] for pair in EXAMPLES.items()]
    write(name, [titles, *rows, ["Label", "Text"], *(pair[::-1] for pair in EXAMPLES.items())])
    with pytest.raises(ValueError, match=r"Row 6 of a\..* is the header again, with its columns in another order"):
        read_table(name, ["text", "label"])


def test_a_cell_of_markup_alone_is_answered_as_a_blank_one(capsys):
    write("a.csv", [["id", "text"], ["1", "<p>Charged twice</p>"], ["2", "<p>&nbsp;</p>"], ["3", ""]])
    assert main(["predict", "--model", STUDENT, "--input=a.csv", "--output=out.csv"]) == 0
    assert [(row[1], bool(row[2])) for row in rows_in("out.csv")[1:]] == [
        ("<p>Charged twice</p>", True),
        ("<p>&nbsp;</p>", False),
        ("", False),
    ]
    said = capsys.readouterr().err
    assert "2 of them had no text, and got no prediction (rows 3, 4)" in said and "index" not in said
