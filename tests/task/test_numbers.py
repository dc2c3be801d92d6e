"""One grammar finds numbers in texts, and a span that is not exactly one number gives null."""

import numpy as np
import pytest

from batchicl.prediction.extraction import Extractor
from batchicl.prediction.predictions import Predictions
from batchicl.task.numbers import Notation, number_of
from batchicl.task.span_forms import Span
from batchicl.task.task import Task

WRITTEN = {
    "1 200,50": 1200.5,
    "1 200 000": 1_200_000,
    "1\u202f200.5": 1200.5,
    "1'200.50": 1200.5,
    "1\u2019200": 1200,
    "1.200,50": 1200.5,
    "1.200.000": 1_200_000,
    "12,34,567": 1_234_567,
    "1,25,000.50": 125_000.5,
    ".99": 0.99,
    "-4.5": -4.5,
    "\uff11\uff12\uff0c\uff10\uff10\uff10": 12_000,
    "\u096a\u096b\u0966\u0966": 4500,
    "\u0661\u066c\u0662\u0660\u0660\u066b\u0665": 1200.5,
    "2 million": 2_000_000,
    "1.1 Billion": 1_100_000_000,
    "3 lakh": 300_000,
    "2 hundred thousand": 200_000,
    "2,5 Mio": 2_500_000,
    "40k": 40_000,
    "3万": 30_000,
    **dict.fromkeys(["1.2.3", "1,2,3", "1½", "5²", "1e5", "3万5000", "2 lakh 50 thousand", "9" * 16]),
}


def extractor(marked, texts=None, answers=None):
    """Return an extractor whose tagger marks these parts of a text, for the first field."""
    texts = texts or [f"Total {n}.50 paid" for n in range(10, 24)]
    task = Task.parse(texts, answers or [{"total": n + 0.5} for n in range(10, 24)])

    def tag(texts):
        return [[(Span(text.index(part), text.index(part) + len(part), 0), 0.8) for part in marked] for text in texts]

    return Extractor(task, tag)


@pytest.mark.parametrize(("written", "value"), WRITTEN.items())
def test_a_marked_number_is_read_whole_or_is_null_and_has_the_taggers_score(written, value):
    found = extractor([written]).answers([(f"Total {written} paid",)], None)
    assert found.answers[0] == {"total": value}
    assert found.confidence[0] == 0.8 if value else found.confidence[0] < 0.1
    assert [(span["text"], span["score"]) for span in found.spans[0]] == [(written, 0.8)] * bool(value)


@pytest.mark.parametrize(
    ("text", "marked", "value"),
    [
        ("Total 1 200,50 EUR", ["1"], 1200.5),
        ("Total 1 200.50 EUR", ["1", "200.50"], 1200.5),
        ("Total 5 000 EUR", ["5"], 5000),
        ("Total 2 million", ["2"], 2_000_000),
        ("Total $.99", ["99"], 0.99),
        ("Total $5m", ["5"], 5_000_000),
        ("Take 5m of it", ["5"], 5),
        ("Take 5 kg", ["5 kg"], 5),
        ("Total Rs.99", ["99"], 99),
        ("At 10:30 250 came", ["250"], 250),
        ("Invoice 12 345.00", ["345.00"], None),
        ("Total 10-20", ["10-20"], None),
        ("Total four", ["four"], None),
        ("No total", [], None),
    ],
)
def test_a_span_that_is_a_part_of_a_number_or_more_than_one(text, marked, value):
    found = extractor(marked).answers([(text,)], None)
    assert found.answers[0] == {"total": value} and found.confidence[0] <= (0.8 if value else 0.2)


@pytest.mark.parametrize(("written", "kept"), [(1200.5, True), (1, False), (200.5, False)])
def test_a_generated_number_is_kept_only_if_it_is_a_whole_number_of_the_text(written, kept):
    generated = Predictions(np.zeros((1, 0)), answers=np.array([{"total": written}]), likelihood=np.array([0.95]))
    found = extractor(["1"]).answers([("Total 1 200,50 EUR",)], generated)
    assert found.answers[0] == {"total": 1200.5} and found.confidence[0] == (0.95 if kept else 0.8)


@pytest.mark.parametrize(
    ("form", "value", "notation"),
    [
        ("Rs {},40,000", lambda n: n * 100_000 + 40_000, Notation()),
        ("{} million", lambda n: n, Notation(scales=False)),
        ("{} 250 ml bottles", lambda n: n, Notation(spaces=False)),
        ("{}.200 EUR", lambda n: n * 1000 + 200, Notation(",")),
    ],
)
def test_the_examples_settle_what_a_numbers_form_leaves_open(form, value, notation):
    texts, answers = [form.format(n) for n in range(1, 9)], [{"total": value(n)} for n in range(1, 9)]
    assert extractor([], texts, answers).copied.fields[0].notation[:3] == notation[:3]


def test_a_cell_has_no_words_of_scale_since_those_may_be_names():
    assert number_of("4K") is None and number_of(" +1,25,000 ") == 125_000
