"""Every format and dialect of a table gives the same rows, whether it is read or written."""

import csv
import datetime
import io
import json

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchicl.data import writing
from batchicl.data.columns import example_columns, text_columns
from batchicl.data.labelled import labelled_rows
from batchicl.data.reading import read_table

PAIRS = [
    ("NA", "praise"),
    ("007", "refund"),
    ("None", "praise"),
    ('The café was late, again; I said "no"', "refund"),
    ("Two\nlines for £5", "praise"),
]
RECORDS = [{"text": text, "label": label} for text, label in PAIRS]
FRAME = pd.DataFrame(RECORDS)


def delimited(rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return buffer.getvalue()


def pairs_in(source, **options):
    table = read_table(source, ["text", "label"], **options)
    fields, text_at, label_at = example_columns(table, [], None, None)
    rows = labelled_rows(table, text_at, label_at, fields=fields)
    return [(text["text"], label) for text, label in zip(rows.texts, rows.labels, strict=True)]


CLEAN = delimited([("text", "label"), *PAIRS])
TEXT_FILES = {
    "clean.csv": CLEAN,
    "semicolons.CSV": delimited([(" Text ", "LABEL"), (), *PAIRS, ("", "")], delimiter=";"),
    "tabs.txt": delimited([("label", "text"), *(pair[::-1] for pair in PAIRS)], delimiter="\t"),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "pasted.csv": CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "hint.csv": "sep=|\n" + delimited([("text", "label"), *PAIRS], delimiter="|"),
    "title.csv": "Text\nExported on Monday, by Support\n\n" + CLEAN,
    "title_and_other_names.csv": delimited([("Tickets", ""), ("", ""), ("Message", "Team"), *PAIRS], delimiter=";"),
    "margins.csv": delimited([("", *row, "", "") for row in [("text", "label"), *PAIRS]]),
    "index.csv": FRAME.rename(columns={"text": "complaint"}).to_csv(),
    "spaced.csv": "label, text\n" + "".join(f"{y}, {delimited([[x]], quoting=csv.QUOTE_ALL)}" for x, y in PAIRS),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "array.jsonl": json.dumps(RECORDS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "rows": RECORDS}),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    **{f"{orient}.json": FRAME.to_json(orient=orient) for orient in ("records", "columns", "index", "split", "table")},
}


@pytest.mark.filterwarnings("ignore:.*as the header")
@pytest.mark.parametrize("name", TEXT_FILES)
def test_ordinary_layouts_give_the_clean_result(name, tmp_path):
    (tmp_path / name).write_bytes(TEXT_FILES[name].encode())
    assert pairs_in(tmp_path / name) == PAIRS


@pytest.mark.filterwarnings("ignore:Reading")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
def test_encodings_also_where_a_long_start_is_ascii(encoding, tmp_path):
    for filler in ([], [("A plain row of text", "praise")] * 20_000):
        (tmp_path / "a.csv").write_bytes(delimited([("text", "label"), *filler, *PAIRS]).encode(encoding))
        assert pairs_in(tmp_path / "a.csv") == filler + PAIRS


def test_a_given_encoding_is_used(tmp_path):
    (tmp_path / "a.csv").write_bytes("text,label\nżółć,x\n".encode("cp852"))
    assert pairs_in(tmp_path / "a.csv", encoding="cp852") == [("żółć", "x")]
    with pytest.raises(ValueError, match="as utf-8 text"):
        pairs_in(tmp_path / "a.csv", encoding="utf-8")
    (tmp_path / "a.csv").write_text(CLEAN, "utf-8-sig")
    assert read_table(tmp_path / "a.csv", encoding="UTF8").columns == ["text", "label"]


@pytest.mark.parametrize(
    "content",
    [
        "id,type,message\n1,photo,Hi\n2,text,Bye\n",
        "kind,words\ntext,Hi\ntext,Bye\n",
        "Ticket ID,Channel,Description\n1,email,Hi\n\n2,Text,Bye\n",
        "Channel,Description\nText,Hi\nemail,Bye\n",
    ],
)
def test_a_cell_that_says_text_is_not_the_header(content, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    assert [row.cells[-1] for row in read_table(tmp_path / "a.csv", ["text"]).rows()] == ["Hi", "Bye"]


def test_a_single_column_keeps_a_row_that_says_text(tmp_path):
    (tmp_path / "a.csv").write_text("Feedback\nLate\nBlank\nText\nRefund\n")
    assert read_table(tmp_path / "a.csv", ["text"]).count == 4


@pytest.mark.parametrize(
    "content",
    [
        "Feedback for March\n\nmessage\nHi\nBye\n",
        "Feedback for March\ntext\nHi\nBye\n",
        "Report:,Tickets\nExported:,2024-01-01\n\nid,message\n1,Hi\n2,Bye\n",
        "Report:,Tickets\nid,message,notes\n1,Hi,\n2,Bye,\n",
        "Report:,Tickets\nname,text\nA,Hi\nB,Bye\n",
    ],
)
def test_a_title_as_wide_as_the_table_is_skipped_with_a_warning(content, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    with pytest.warns(UserWarning, match="as the header"):
        table = read_table(tmp_path / "a.csv", ["text"])
    (column,) = text_columns(table, None)
    assert [row.cells[column] for row in table.rows()] == ["Hi", "Bye"]


def test_a_sheet_that_describes_the_columns_is_not_taken_for_the_data(tmp_path):
    book = openpyxl.Workbook()
    for title, rows in {"Data": ["id message", "1 Hi"], "About": ["column type", "message text"]}.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row.split())
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match="Choose one"):
        read_table(tmp_path / "a.xlsx", ["text"])


def test_quotes_that_may_have_joined_rows_are_named(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Great\n2\tA 27"\n3\tFine\n')
    with pytest.raises(ValueError, match=r"Row 2 of .* opens a quote"):
        read_table(tmp_path / "a.tsv", ["text"])


def test_tabs_without_quoting(tmp_path):
    (tmp_path / "a.tsv").write_text('text\tlabel\n"Great" film\tx\nDull\ty\n')
    assert pairs_in(tmp_path / "a.tsv") == [('"Great" film', "x"), ("Dull", "y")]


def test_label_spellings_become_the_commonest(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\na,yes\nb,Yes \nc, Yes\nd,no\ne,no.\n")
    with pytest.warns(UserWarning, match="'yes' as 'Yes'"):
        assert [label for _, label in pairs_in(tmp_path / "a.csv")] == ["Yes", "Yes", "Yes", "no", "no"]


@pytest.mark.filterwarnings("ignore:.*as the header")
def test_a_workbook_gives_its_one_likely_sheet_or_asks(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active.append(["Notes for the team"])
    sheet = book.create_sheet("May")
    for row in [("Tickets",), (), ("Text", "Label"), *PAIRS[:2], (), *PAIRS[2:]]:
        sheet.append([None, *row])
    book.save(path)
    assert pairs_in(path) == PAIRS
    assert (read_table(path, ["text"]).columns, next(read_table(path, ["text"]).rows()).number) == (
        ["Text", "Label"],
        4,
    )
    book.copy_worksheet(sheet).title = "June"
    book.save(path)
    with pytest.raises(ValueError, match="'May', 'June'"):
        pairs_in(path)
    assert pairs_in(f"{path}@June") == PAIRS


def test_parquet_and_data_sets_give_class_names(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    data = datasets.Dataset.from_list(RECORDS).class_encode_column("label")
    data.to_parquet(tmp_path / "set/train.parquet")
    data.save_to_disk(tmp_path / "saved")
    FRAME.to_parquet(tmp_path / "plain.parquet")
    for name in ("set", "set/train.parquet", "saved", "plain.parquet"):
        assert pairs_in(tmp_path / name) == PAIRS
    assert pairs_in(f"{tmp_path}/set@train[:2]") == PAIRS[:2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": \n', "Line 3 of"),
        ("a.json", '["a", "b"]', "Row 1 of .* not an object"),
        ("a.jsonl", '{"text": "a", "label": {"x": 1}}\n', "line 1 .* is a dict"),
        ("a.csv", "text,TEXT,label\nab,cd,x\n", "no obvious text column"),
        ("a.xlsx", "text\n", "not an xlsx"),
        ("a.parquet", "text\n", "not a Parquet"),
        ("a.xls", "text\n", "save it as CSV"),
        ("a.csv", None, "no file"),
    ],
)
def test_faults_are_named(name, content, message, tmp_path):
    if content:
        (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        pairs_in(tmp_path / name)


CELLS = st.text(st.sampled_from([*'ab é,;|\t"\n0']), max_size=8)


@settings(max_examples=150)
@given(st.lists(st.tuples(CELLS, CELLS), max_size=5), st.sampled_from(",;\t|"))
def test_whatever_a_csv_writer_wrote_is_read_back(tmp_path, rows, separator):
    rows = [[str(number), *cells] for number, cells in enumerate(rows)]
    (tmp_path / "a.csv").write_bytes(delimited([("id", "text", "note"), *rows], delimiter=separator).encode())
    assert [row.cells for row in read_table(tmp_path / "a.csv", ["text"]).rows()] == rows


def test_only_delimited_output_guards_against_formulas(tmp_path):
    cells = ["=1+1", " @SUM(A1)", "-2+3", "\t=1", "-5", "+1.5e3", "a=b"]
    for kind in ("csv", "jsonl", "parquet"):
        writing.write_table(tmp_path / kind, kind, ["=a"], [None], lambda: ([cell] for cell in cells))
    with (tmp_path / "csv").open(newline="") as file:
        assert [cell for (cell,) in csv.reader(file)] == ["'" + cell for cell in ["=a", *cells[:4]]] + cells[4:]
    assert [json.loads(line)["=a"] for line in (tmp_path / "jsonl").read_text().splitlines()] == cells
    assert pq.read_table(tmp_path / "parquet")["=a"].to_pylist() == cells


def test_parquet_types_hold_for_every_row_group(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "ROW_GROUP", 1)
    day = datetime.date(2024, 5, 1)
    rows = [[None, 1, 1, {}, 1], [day, 2.5, "x", {"a": 1}, 2]]
    writing.write_table(tmp_path / "a", "parquet", "aabcd", [None] * 4 + [pa.int8()], lambda: rows)
    table = pq.read_table(tmp_path / "a")
    assert table.to_pydict() == {
        "a": [None, day],
        "a_2": [1, 2.5],
        "b": ["1", "x"],
        "c": ["{}", '{"a": 1}'],
        "d": [1, 2],
    }
    assert table.schema.field("d").type == pa.int8()
