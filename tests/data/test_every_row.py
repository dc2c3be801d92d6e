"""Every row and value that goes in comes out, and a file that cannot be read says why in one line."""

import datetime
import json
import random
import re
import unicodedata
import warnings
import zipfile
from http.server import BaseHTTPRequestHandler

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchicl.data import writing
from batchicl.data.columns import text_columns
from batchicl.data.labelled import labelled_rows
from batchicl.data.reading import read_table
from batchicl.data.tasks import TaskData

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FORMATS = ["csv", "tsv", "jsonl", "json", "xlsx", "parquet"]


def text_file(path, content):
    path.write_text(content, "utf-8")
    return path


def workbook(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return path


def labelled_as(kind, folder, labels):
    """Write rows with these labels in the format `kind`, and return the table that is read back."""
    frame = pd.DataFrame({"text": [f"Two\nlines {n}" for n in range(len(labels))], "label": labels})
    writers = {
        "csv": lambda to: frame.to_csv(to, index=False),
        "tsv": lambda to: frame.to_csv(to, index=False, sep="\t"),
        "jsonl": lambda to: frame.to_json(to, orient="records", lines=True),
        "json": lambda to: frame.to_json(to, orient="records", indent=1),
        "xlsx": lambda to: frame.to_excel(to, index=False),
        "parquet": frame.to_parquet,
    }
    path = folder / f"a.{kind}"
    writers[kind](path)
    return read_table(path, ["text", "label"])


def cells_in(source, wanted=("text",)):
    return [row.cells for row in read_table(source, wanted).rows()]


def refusal(call, *arguments):
    """Return the message of the ValueError that a call raises, which must be one line."""
    with pytest.raises(ValueError) as caught:
        call(*arguments)
    (line,) = str(caught.value).splitlines()
    return line


@pytest.mark.parametrize("header", ["message", "text", "Feedback", "Description"])
@pytest.mark.parametrize(
    "texts",
    [
        *(
            [text.replace(", ", separator) for text in ("No, it still crashes", "Hi, where is it", "Thanks, bye")]
            for separator in (", ", ",", "; ", ";", "\t", " | ")
        ),
        ["hello", "text", "bye now"],
        ["text", "hello", "bye now"],
        ["hello there", "Text", "No, it broke", "Hi, you", "Oh, well", "Thanks, bye"],
        ["hello", "Wrong ID, again", "Hi, you", "Thanks, bye"],
        ["No, it broke", "Order 55, where is it", "Thanks, bye"],
        ['He said,"go"', ",", "Fine"],
    ],
)
def test_a_single_column_keeps_every_text(header, texts, tmp_path):
    lines = text_file(tmp_path / "a.csv", "\n".join([header, *texts]))
    for path in (lines, workbook(tmp_path / "a.xlsx", [[cell] for cell in [header, *texts]])):
        for wanted in (["text"], [header, "text"]):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*as one column")
                table = read_table(path, wanted)
            assert (table.columns, text_columns(table, None)) == ([header], [0])
            assert [row.cells for row in table.rows()] == [[text] for text in texts]


@pytest.mark.parametrize("texts", ["No, it broke\nHi, you\nThanks, bye", "hello\ntext\nbye now"])
def test_an_unknown_lone_header_is_asked_about(texts, tmp_path):
    table = read_table(text_file(tmp_path / "a.csv", f"Anliegen\n{texts}"), ["text"])
    assert table.count == 3
    assert "['Anliegen']" in refusal(text_columns, table, None)


def test_a_single_column_that_could_be_a_table_is_said(tmp_path):
    with pytest.warns(UserWarning, match="as one column.*';' separates"):
        assert len(cells_in(text_file(tmp_path / "a.csv", "Message\nAsk;Team\nHi;a\nBye;b\n"))) == 3


@pytest.mark.parametrize("title", ["Tickets", "Feedback", "Calls in May"])
@pytest.mark.parametrize("header", ["id,text", "No,What happened", "Name, message"])
def test_a_narrow_title_is_named(title, header, tmp_path):
    rows = [[title], ["Draft"], header.split(","), ["1", "Hi"], ["2", "Bye"]]
    lines = text_file(tmp_path / "a.csv", "\n".join(map(",".join, rows)))
    for path in lines, workbook(tmp_path / "a.xlsx", rows):
        with pytest.warns(UserWarning, match=rf"row 1 \('{title}'\), row 2 \('Draft'\) as a title"):
            table = read_table(path, ["text"])
        assert ([row.cells for row in table.rows()], text_columns(table, None)) == (rows[3:], [1])


@pytest.mark.parametrize("title", ["Tickets\n", "Feedback\n\n", "Tickets\nMay 2024\n\n"])
def test_a_title_that_could_be_a_header_is_named(title, tmp_path):
    with pytest.warns(UserWarning, match=r"skipping row 1 \('(Tickets|Feedback)'\)"):
        assert cells_in(text_file(tmp_path / "a.csv", f"{title}text\nHi\nBye\n")) == [["Hi"], ["Bye"]]


def test_a_lone_header_needs_no_rows(tmp_path):
    assert text_columns(read_table(text_file(tmp_path / "a.csv", "message\n"), ["text"]), None) == [0]


def test_texts_that_a_spreadsheet_has_split_are_said(tmp_path):
    table = read_table(text_file(tmp_path / "a.csv", "message,\nNo, it broke\nHi, you\n"), ["text"])
    assert re.match("Row 2 .* ' it broke' in a column with no name", refusal(text_columns, table, None))


def test_unquoted_commas_in_every_row_do_not_make_the_header_a_title(tmp_path):
    path = text_file(tmp_path / "a.csv", "id,message\n1,Hi, you\n2,Oh, well\n3,Thanks, bye\n")
    assert "Row 2 of" in refusal(cells_in, path)


@pytest.mark.parametrize(
    "content",
    [
        '{"text": "a"}\n{}\n{"text": "b"}\n',
        '[{"text": "a"}, {}, {"text": "b"}]',
        '{"text": {"0": "a"}, "note": {"1": null, "2": "b"}}',
    ],
)
def test_a_record_with_nothing_in_it_is_a_row(content, tmp_path):
    rows = cells_in(text_file(tmp_path / "a.json", content))
    assert [[cell for cell in row if cell] for row in rows] == [["a"], [], ["b"]]


NOON = datetime.datetime(2024, 5, 1, 12)


@pytest.mark.parametrize("group", [1, 4096])
@pytest.mark.parametrize(
    ("cells", "written"),
    [
        ([2.5, True, None], ["2.5", "true", None]),
        ([False, 3], ["false", "3"]),
        ([2**53 + 1, 0.5], ["9007199254740993", "0.5"]),
        ([2**64, 1], [str(2**64), "1"]),
        ([[2.5, True], []], ["[2.5, true]", "[]"]),
        ([[[0.5]], [[2**53 + 1]]], ["[[0.5]]", "[[9007199254740993]]"]),
        ([["a"], "bc"], ['["a"]', "bc"]),
        ([NOON, 5], [str(NOON), "5"]),
        ([["\ud83d"], None], ['["\\ud83d"]', None]),
        *[(same, same) for same in ([2**53 + 1, 1], [True, None], [[], [[1], None]], [NOON], [NOON.time()], [None])],
    ],
)
def test_parquet_changes_no_value(cells, written, group, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "ROW_GROUP", group)
    writing.write_table(tmp_path / "a", "parquet", ["a"], [None], lambda: ([cell] for cell in cells))
    assert repr(pq.read_table(tmp_path / "a")["a"].to_pylist()) == repr(written)


@pytest.mark.parametrize(
    ("value", "number_format", "read"),
    [
        (7, "00000", "00007"),
        (0, "000", "000"),
        (-7, "000", "-007"),
        (123456, "00000", "123456"),
        (1234567, r"000\-00\-0000", "001-23-4567"),
        (7, '[$-409]"ID-"0000;@', "ID-0007"),
        (612345678, "0#########", "0612345678"),
        (612345678, r"\0#", "0612345678"),
        (7.5, "00000", 7.5),
        *[(7, amount, 7) for amount in ("General", "0", "@", "0.00", "#,##0", "0%", '0" kg"', "0.00E+00")],
    ],
)
def test_a_code_in_a_sheet_keeps_its_zeros(value, number_format, read, tmp_path):
    book = openpyxl.load_workbook(workbook(tmp_path / "a.xlsx", [["id", "text"], [value, "Hi"]]))
    book.active["A2"].number_format = number_format
    book.save(tmp_path / "a.xlsx")
    assert cells_in(tmp_path / "a.xlsx") == [[read, "Hi"]]


@pytest.mark.parametrize(
    ("kind", "place"), list(zip(FORMATS, ["Row 3", "Row 3", "Line 2", "Row 2", "Row 3", "Row 2"], strict=True))
)
def test_messages_tell_lines_from_rows(kind, place, tmp_path):
    table = labelled_as(kind, tmp_path, ["x", "y;z"])
    assert refusal(labelled_rows, table, [0], [1]).startswith(f"{place} of")
    assert table.unit == place.split()[0].lower()


def test_no_message_prints_a_long_label_whole(tmp_path):
    long = "word " * 400
    with pytest.warns(UserWarning) as told:
        labelled_rows(labelled_as("csv", tmp_path, [long, long.upper(), f"['{long}']"]), [0], [1], lists=False)
    assert [len(str(each.message)) < 400 for each in told] == [True]


def nested(depth):
    return "[" * depth + "1" + "]" * depth


@pytest.mark.parametrize("depth", [100, 700, 2000, 200_000])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_json_past_the_depth_limit_is_refused(depth, name, tmp_path):
    path = text_file(tmp_path / name, f'{{"text": "a", "deep": {nested(depth)}}}')
    assert re.search(f"{name} nests .* over 100 deep", refusal(cells_in, path))


@pytest.mark.parametrize("depth", [16, 17, 99])
def test_json_within_the_depth_limit_is_written(depth, tmp_path):
    rows = cells_in(text_file(tmp_path / "a.jsonl", f'{{"deep": {nested(depth)}}}'))
    for kind in ("csv", "jsonl", "parquet"):
        writing.write_table(tmp_path / f"out.{kind}", kind, ["deep"], [None], lambda: rows)
        assert str(cells_in(tmp_path / f"out.{kind}")[0][0]) == nested(depth)


@pytest.mark.parametrize(
    "content",
    [
        '{"columns": 1, "data": [[1]]}',
        '{"columns": ["text"], "data": 1}',
        '{"columns": ["text"], "data": [1]}',
        '{"columns": ["text"], "data": [["a", "b"]]}',
        '{"text": ' + "1" * 5000 + "}",
    ],
    ids=range(5),
)
def test_json_of_a_wrong_shape_is_refused(content, tmp_path):
    assert "a.json" in refusal(cells_in, text_file(tmp_path / "a.json", content))


@pytest.mark.parametrize(
    "member", ["[Content_Types].xml", "xl/workbook.xml", "xl/styles.xml", "xl/worksheets/sheet1.xml"]
)
@pytest.mark.parametrize("damage", ["cut", "not xml", "checksum"])
def test_a_damaged_workbook_is_refused(member, damage, tmp_path):
    sound = workbook(tmp_path / "sound.xlsx", [["text"], *[[n] for n in range(2000)]])
    path = tmp_path / "a.xlsx"
    with zipfile.ZipFile(sound) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, {"cut": data[:-200], "not xml": b"<a><b"}.get(damage, data) if name == member else data)
        new.getinfo(member).CRC ^= damage == "checksum"
    assert "a.xlsx is not an xlsx workbook, or is damaged" in refusal(cells_in, path)


def test_a_workbook_that_has_lost_a_sheet_is_refused(tmp_path):
    path = workbook(tmp_path / "a.xlsx", [["text"], ["Hi"]])
    path.write_bytes(path.read_bytes().replace(b"worksheets/sheet1.xml", b"worksheets/sheet9.xml"))
    assert "The sheet 'Sheet' is missing" in refusal(cells_in, path)


def test_a_date_out_of_range_names_its_column(tmp_path):
    pq.write_table(pa.table({"text": ["Hi"], "due": pa.array([2**30], pa.date32())}), tmp_path / "a.parquet")
    assert re.search("a.parquet, the column 'due' .*out of range", refusal(cells_in, tmp_path / "a.parquet"))


def test_parquet_damaged_anywhere_is_read_or_refused_by_name(tmp_path):
    path = tmp_path / "a.parquet"
    chance = random.Random(0)
    refused = []
    data = datasets.Dataset.from_dict({"text": [f"Text {n}" for n in range(20)], "label": ["a", "b"] * 10})
    pq.write_table(data.class_encode_column("label").data.table, path)
    sound = path.read_bytes()
    for at in range(0, len(sound), 7):
        path.write_bytes(sound[:at] + chance.randbytes(2) + sound[at + 2 :])
        try:
            cells_in(path)
        except ValueError as error:
            refused.append(str(error))
    assert len(refused) > 50
    assert [line for line in refused if "a.parquet" not in line or not line.isprintable()] == []


@pytest.mark.parametrize(
    ("files", "split"),
    [
        ({}, ""),
        ({"train.jsonl": '{"text": "a", "label": "x"}'}, "@nowhere"),
        ({"train.jsonl": '{"text": "a"}\n{"text": '}, ""),
        ({"train.parquet": "text"}, ""),
        ({"state.json": "{}", "dataset_info.json": "{}"}, ""),
        ({"dataset_dict.json": "[]"}, ""),
        ({"dataset_dict.json": '{"splits": []}'}, ""),
    ],
)
def test_a_folder_that_is_no_data_set_is_refused(files, split, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "set"
    folder.mkdir()
    for name, content in files.items():
        text_file(folder / name, content)
    assert str(folder) in refusal(cells_in, f"{folder}{split}")
    assert str(folder) in refusal(TaskData.load, f"{folder}{split}")


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        status, code = (403, "GatedRepo") if "/closed" in self.path else (404, "RepoNotFound")
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET


@pytest.mark.slow
def test_a_missing_or_gated_data_set_is_refused(hub):
    hub.RequestHandlerClass = Refusing
    code = (
        "from batchicl.data.reading import read_table\n"
        "for name in ('some/absent', 'some/closed'):\n"
        "    try: read_table(name)\n"
        "    except ValueError as error: print(error)"
    )
    absent, closed = hub.python(code).stdout.splitlines()
    assert re.match("some/absent .*doesn't exist", absent)
    assert re.match("some/closed .*gated", closed)


@pytest.mark.parametrize(
    "content",
    [
        *(b"", b'{"name": ', b"[]", b"null", b'{"name": "caf\xe9"}', nested(2000).encode()),
        *(json.dumps({key: 5}).encode() for key in ("name", "kind", "fields", "instruction", "template")),
        *(b'{"fields": "text"}', b'{"fields": [1]}', b'{"kind": ["generation"]}', b'{"template": "{text"}'),
    ],
    ids=lambda content: repr(content[:30]),
)
def test_a_bad_task_json_is_refused(content, task_folder):
    folder = task_folder("task")
    (folder / "task.json").write_bytes(content)
    assert "task.json" in refusal(TaskData.load, folder)


@pytest.mark.parametrize("kind", FORMATS)
def test_labels_that_look_the_same_are_one_class(kind, tmp_path):
    labels = ["café", unicodedata.normalize("NFD", "café"), "a b", "a\N{NO-BREAK SPACE}b"]
    table = labelled_as(kind, tmp_path, labels)
    assert labelled_rows(table, [0], [1]).labels == ["café", "café", "a b", "a b"]
    assert [row.cells[1] for row in table.rows()] == labels


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "b", "c"], "'label' of .* all 3 labels are distinct.*wrong column"),
        ([1, 2, 3], "wrong column"),
    ],
)
def test_doubtful_classes_are_kept_with_a_warning(labels, message, tmp_path):
    table = labelled_as("jsonl", tmp_path, labels)
    with pytest.warns(UserWarning, match=message):
        assert labelled_rows(table, [0], [1], lists=False).labels == labels
    assert labelled_rows(table, [0], [1], merge_spellings=False, lists=False).labels == labels


def test_ordinary_classes_raise_no_doubt(task_folder, tmp_path):
    labels = ["[spam]", "(0, 10]", "Food, drink", "[spam]"]
    assert labelled_rows(labelled_as("csv", tmp_path, labels), [0], [1]).labels == labels
    folder = task_folder("task")
    text_file(folder / "test.jsonl", "\n".join(json.dumps({"text": "Hi", "label": label}) for label in "xyz"))
    assert TaskData.load(folder).test.labels == ["x", "y", "z"]
