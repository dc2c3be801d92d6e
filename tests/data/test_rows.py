"""Rows that were read from a table keep their row numbers, and those play no part in what the rows are."""

import pickle
import random
from dataclasses import asdict

import pytest

from batchicl.data.examples import ColumnChoice, read_rows
from batchicl.data.reading import read_table
from batchicl.data.rows import Rows
from batchicl.task.kinds import KINDS
from batchicl.task.spec import TaskSpec

NUMBER_OF = {"one": 2, "three": 4, "four": 5, "five": 6}


@pytest.fixture
def rows(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("message,label\none,a\ntwo,\nthree,b\nfour,a\nfive,b\n")
    return read_rows(read_table(path, ["label"]), TaskSpec("classification"), ColumnChoice())[0]


def test_rows_keep_their_numbers(rows):
    assert rows.texts == [{"text": text} for text in NUMBER_OF]
    for derived in (
        rows.take([3, 0]),
        rows.first(2),
        rows.with_labels(["a", None, "a", "b"]).in_scope(),
        rows.with_fields(["review"]),
        rows.mislabelled(0.5, random.Random(0)),
        rows.shuffled_labels(random.Random(0)),
        *rows.split(KINDS["classification"], 0.5),
        Rows.join([rows.take([2]), Rows([], []), rows.first(1)]),
        pickle.loads(pickle.dumps(rows)),
    ):
        assert derived.numbers == [NUMBER_OF[text] for (text,) in derived.field_values()] != []


def test_rows_of_no_table_have_no_numbers(rows):
    made = Rows([{"text": "six"}], ["a"])
    assert made.take([0]).numbers == Rows.join([rows, made]).numbers == []


def test_numbers_are_no_part_of_equality_or_of_cache_keys(rows):
    assert rows == Rows(rows.texts, rows.labels)
    assert asdict(rows) == {"texts": rows.texts, "labels": rows.labels}
