"""Documents, several files, workbooks in and out, and bytes that mislead."""

import datetime
import re

import openpyxl
import pytest

from batchicl.data.documents import join_tables
from batchicl.data.reading import read_table
from batchicl.data.writing import write_table

ARTICLE = "Porto, a city in Portugal, lies on the Douro.\n\nIt is known for wine, bridges and rain.\n"


def cells_of(table):
    return [row.cells for row in table.rows()]


@pytest.mark.parametrize("text", [ARTICLE, "Complaint\n\n" + ARTICLE, "One line", '"Quoted," she said.\r\nNo, why?'])
def test_a_lone_text_file_is_one_document(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode())
    with pytest.warns(UserWarning, match="as one document"):
        assert cells_of(read_table(tmp_path / "a.txt", ["text"])) == [["a.txt", text]]


@pytest.mark.parametrize("text", ["text\na, b\nc\n", "Text \na, b\n\nc\n", "id,text\n1,a\n2,b", "Q1\tQ2\na\tb\nc\td"])
def test_a_text_file_with_a_header_is_a_table(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert read_table(tmp_path / "a.txt", ["text"]).count == 2


def test_a_folder_has_a_row_for_each_document_and_names_what_it_leaves_out(tmp_path):
    for name in ("b.txt", "a.md", "c.pdf", ".hidden.txt"):
        (tmp_path / name).write_text(ARTICLE)
    with pytest.warns(UserWarning, match=r"leaving out 1 file that is .*c\.pdf"):
        assert cells_of(read_table(tmp_path)) == [["a.md", ARTICLE], ["b.txt", ARTICLE]]


@pytest.mark.parametrize("heading", ["Message", "Review", "Feedback", "Label", "ID"])
def test_a_letter_under_a_heading_is_one_document_even_if_a_model_has_such_a_column(tmp_path, heading):
    text = f"{heading}\nDear team\nMy parcel is late.\nAna\n"
    (tmp_path / "a.txt").write_text(text)
    with pytest.warns(UserWarning, match="as one document"):
        assert cells_of(read_table(tmp_path / "a.txt", [heading, "text"])) == [["a.txt", text]]


@pytest.mark.filterwarnings("ignore:Reading")
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Здравствуйте, где мой заказ?", "cp1251"),
        ("Де моє замовлення? Поверніть гроші.", "cp1251"),
        ("Moje zásilka ještě nedorazila. Prosím o vrácení peněz.", "cp1250"),
        ("Gdzie jest moja przesyłka?", "cp1250"),
    ],
)
def test_a_short_document_keeps_its_letters(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_text(text, encoding)
    assert cells_of(read_table(tmp_path)) == [["a.txt", text]]


def test_linked_folders_are_followed_and_each_is_read_once(tmp_path):
    for name in ("documents/march/a.txt", "archive/b.txt", "beside/c.txt"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(ARTICLE)
    links = {
        "documents/old": "archive",
        "documents/latest": "documents/march",
        "documents/up": ".",
        "archive/back": "documents",
        "documents/gone.txt": "nothing",
        "documents/itself": "documents/itself",
    }
    for name, target in links.items():
        (tmp_path / name).symlink_to(tmp_path / target)
    with pytest.warns(UserWarning, match="leaving out 2 files .*gone.txt"):
        assert [name for name, _ in cells_of(read_table(tmp_path / "documents"))] == ["march/a.txt", "old/b.txt"]


def test_several_files_are_joined_by_their_titles_and_their_text_columns(tmp_path):
    (tmp_path / "a.csv").write_text("ID,text\n1,a\n")
    (tmp_path / "b.csv").write_text("message,note,id\nb,n,2\n")
    table, found = join_tables([(read_table(tmp_path / "a.csv"), [1]), (read_table(tmp_path / "b.csv"), [0])])
    assert (table.columns, found) == (["file", "ID", "text", "note"], [2])
    assert cells_of(table) == [[f"{tmp_path}/a.csv", "1", "a", None], [f"{tmp_path}/b.csv", "2", "b", "n"]]


def test_a_workbook_keeps_every_value_and_runs_none(tmp_path):
    row = ["=1+1", "007", 7, 2.5, True, None, "a\x1b[0m_x0041_\r\n", datetime.datetime(2024, 5, 1), 10**17, ["a"]]
    write_table(tmp_path / "a.xlsx", "xlsx", ["text", *"abcdefghi"], [], lambda: [row])
    assert cells_of(read_table(tmp_path / "a.xlsx", ["text"])) == [[*row[:-2], str(10**17), '["a"]']]
    assert openpyxl.load_workbook(tmp_path / "a.xlsx").active["A2"].data_type == "s"
    with pytest.raises(ValueError, match="32,767 characters"):
        write_table(tmp_path / "a.xlsx", "xlsx", ["text"], [], lambda: [["x" * 40_000]])


def test_a_merged_label_covers_its_rows_and_an_uncomputed_formula_is_refused(tmp_path):
    book = openpyxl.Workbook()
    sheet = book.active
    for row in (["Our tickets"], ["text", "label"], ["a", "billing"], ["b"], ["c"], ["d"], ["e", "login"]):
        sheet.append(row)
    sheet.merge_cells("A1:B1"), sheet.merge_cells("B3:B5"), book.save(tmp_path / "a.xlsx")
    with pytest.warns(UserWarning, match="as a title"):
        labels = [label for _, label in cells_of(read_table(tmp_path / "a.xlsx", ["text"]))]
    assert labels == ["billing"] * 3 + [None, "login"]
    sheet["A6"] = '="a"&"b"'
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match="formula in A6 has never been computed"):
        read_table(tmp_path / "a.xlsx", ["text"])


def test_colour_codes_are_text_and_a_stray_byte_is_named(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("text\n" + "\x1b[31mERROR\x1b[0m disk\n" * 50)
    assert cells_of(read_table(path, ["text"]))[0] == ["\x1b[31mERROR\x1b[0m disk"]
    path.write_bytes(("text\n" + "Grüße für café\n" * 300).encode() + b"caf\xe9\n")
    with pytest.raises(ValueError, match="is UTF-8, but for a byte in line 302"):
        read_table(path, ["text"])


@pytest.mark.parametrize("name", [r"C:\clients\acme\tickets.csv", "C:/clients/tickets", "D:tickets.csv", "db:a.csv"])
def test_a_mistyped_path_is_not_looked_up(name, monkeypatch):
    monkeypatch.delattr("batchicl.data.arrow.load_splits")
    with pytest.raises(ValueError, match=re.escape(f"no file or folder {name}")):
        read_table(name)
