"""A figure's sign and scale are read from the text, taken from the examples where they are in doubt, or null."""

import re

import numpy as np
import pytest

from batchicl.prediction.extraction import Extractor
from batchicl.prediction.predictions import Predictions
from batchicl.task.marks import DASHES
from batchicl.task.numbers import number_of
from batchicl.task.span_forms import Span
from batchicl.task.task import Task

SENTENCE = "Balance of {} on the account"
DOLLARS = [(f"${n}12.30", n * 100 + 12.3) for n in range(1, 13)]


def extractor(examples=DOLLARS, marked=r"250(\.00|,00)?|\b5(?![.,]?\d)"):
    """Return an extractor whose tagger marks the digits alone, leaving out every sign, bracket and scale."""
    task = Task.parse([SENTENCE.format(text) for text, _ in examples], [{"amount": value} for _, value in examples])
    assert task.copied_fields.is_tagged
    return Extractor(task, lambda texts: [[(Span(*re.search(marked, text).span(), 0), 0.9)] for text in texts])


def amount_in(text, examples=DOLLARS):
    return extractor(examples).answers([(text,)], None).answers[0]["amount"]


@pytest.mark.parametrize("dash", DASHES)
@pytest.mark.parametrize(
    "form",
    [
        "-250",
        "-$250.00",
        "$-250.00",
        "$ -250.00",
        "-$ 250",
        "-US$250",
        "-USD 250",
        "USD -250",
        "USD-250",
        "-Rs. 250",
        "-R$\xa0250,00",
        "-250,00 €",
        "-R250",
        "(-$250)",
        "-kr 250",
        "\u200e-\u200e250",
    ],
)
def test_a_minus_counts_on_either_side_of_the_currency(form, dash):
    assert amount_in(SENTENCE.format(form.replace("-", dash))) == -250


@pytest.mark.parametrize(
    "text",
    [
        "-$250.00",
        "Total: -$250",
        "Total \u2212 $250",
        "Total:-250",
        "2024-01-05 -$250.00",
        "2024-01-05 EUR -250",
        "2024-01-05 EUR-250",
        "Was $30.00 -$250.00",
        "Refund - -$250",
        "余额-250元",
    ],
)
def test_a_minus_counts_whatever_comes_before_it(text):
    assert amount_in(text) == -250


@pytest.mark.parametrize(
    "text",
    [
        *("Total - $250", "Total \u2013 250", "Total\u2014$250", "Total-$250", "Total -- $250", "Total --$250"),
        *("Total:- Rs 250", "Items:\n- $250 for the desk", "Invoice INV-250", "About +/-$250"),
        *("$100-$250", "$100 - $250", "100\u2013250", "$1k-$250", "100€-250€", "100 EUR-250 EUR", "100 € - 250 €"),
        *("$250-$300", "$250 - $300", "$300 \u2212 $250", "$300 minus $250"),
        *("A $250-a-month plan", "$250\u2014a lot", "$250 - paid", "Rs 250/-", "CHF 250.-", "250- or 300-dollar"),
        *("It is due (total $250)", "It is due ($250 each)", "(+$250)", "Pay $250 Dr. Smith said"),
        *("A $250 T-shirt", "A $250 B&B", "$250 to me", "$250 CRM licence", "A $250 bill"),
    ],
)
def test_a_hyphen_or_parenthesis_that_is_no_sign_changes_nothing(text):
    assert amount_in(text) == 250


IN_DOUBT = {
    **dict.fromkeys(["($250.00)", "$(250.00)", "( $ 250.00 )", "(250)", "(250,00 €)", "(USD 250)", "<250.00>"], -250),
    **dict.fromkeys(["$250.00-", "250.00\u2212", "250,00 €-", "250,00- EUR", "$250.00 -.", "- $250", "$ - 250"], -250),
    **dict.fromkeys(["$250.00 CR", "250.00CR", "$250 Cr", "250 EUR CR", "$250 (CR)", "CR $250", "$250.00 DR"], -250),
    **dict.fromkeys(["Rs 250 Dr", "minus $250", "▲250円"], -250),
    **dict.fromkeys(["$5 M", "$5 m", "5m", "$5 MM", "$5 mil", "$5mil", "$5 mill", "5 M EUR"], 5 * 10**6),
    **{"$5 B": 5 * 10**9, "$5T": 5 * 10**12, "$5 T": 5 * 10**12, "$5 k": 5_000, "5 mil pesos": 5_000},
    **{"₹5 cr": 5 * 10**7, "Rs 5 Cr": 5 * 10**7, "($5 M)": -5 * 10**6},
}


@pytest.mark.parametrize("written", IN_DOUBT)
def test_a_mark_in_doubt_gives_null_with_low_confidence(written):
    found = extractor().answers([(SENTENCE.format(written),)], None)
    assert found.answers[0] == {"amount": None} and found.confidence[0] < 0.1 and found.spans[0] == []


@pytest.mark.parametrize("is_meant", [True, False])
@pytest.mark.parametrize(("written", "value"), IN_DOUBT.items())
def test_one_example_with_a_mark_settles_its_meaning(written, value, is_meant):
    digits = 250 if "250" in written else 5
    value = value if is_meant else digits
    example = written.replace(str(digits), str(digits + 2)), value // digits * (digits + 2)
    assert amount_in(SENTENCE.format(written), [*DOLLARS, example]) == value


@pytest.mark.parametrize(
    ("example", "written", "value"),
    [
        (("$7.50 DR", -7.5), "$250.00 CR", 250),
        (("$7.50 CR", 7.5), "$250.00 DR", None),
        (("Rs 7 cr", 70_000_000), "$250.00 CR", None),
        (("($7.50)", -7.5), "$250.00-", None),
        (("($0.00)", 0), "($250.00)", None),
        (("-$7.50", 7.5), "-$250.00", 250),
        (("$7M", 7_000_000), "$5 m", 5_000_000),
        (("fees - $7.50", -7.5), "fees - $250", -250),
    ],
)
def test_an_example_shows_no_more_than_its_own_mark(example, written, value):
    assert amount_in(SENTENCE.format(written), [*DOLLARS, example]) == value


@pytest.mark.parametrize(
    ("written", "value"),
    [("-$5M", -5e6), ("$5b", 5e9), ("5 M€", 5e6), ("5 k€", 5e3), ("5m EUR", 5e6), ("5 mil millones", 5e9)],
)
def test_a_clear_scale_needs_no_example(written, value):
    assert amount_in(SENTENCE.format(written)) == value


@pytest.mark.parametrize("text", ["five (5) days", "5 m of cable", "5 t of sand", "Seat 5B", "5 K"])
def test_counts_are_not_read_as_accounts(text):
    assert amount_in(text, [(f"{n} items", n) for n in range(10, 22)]) == 5


def test_examples_that_all_have_a_sign_are_copied_and_keep_their_answers():
    examples = [(f"(${n}.50)" if n % 2 else f"-${n}.50", -n - 0.5) for n in range(10, 22)]
    found = extractor(examples).answers([(SENTENCE.format(text),) for text, _ in examples], None)
    assert list(found.answers) == [{"amount": value} for _, value in examples]
    assert [spans[0]["text"] for spans in found.spans] == [text for text, _ in examples]


def test_examples_that_contradict_each_other_are_not_copied():
    assert Task.parse(["($5)", "($6)"], [{"amount": -5}, {"amount": 6}]).copied_fields is None


def test_a_currency_within_the_sign_can_be_a_field_too():
    answers = [{"amount": -n, "currency": ("USD", "EUR")[n % 2]} for n in range(10, 22)]
    task = Task.parse([f"Paid -{each['currency']} {-each['amount']}" for each in answers], answers)
    found = Extractor(task, lambda _: [[(Span(6, 9, 1), 0.9), (Span(10, 13, 0), 0.9)]]).answers(
        [("Paid -GBP 250",)], None
    )
    assert found.answers[0] == {"amount": -250, "currency": "GBP"} and found.confidence[0] == pytest.approx(0.81)


def test_a_lesser_number_does_not_stand_in_for_one_in_doubt():
    task = Task.parse([text for text, _ in DOLLARS], [{"amount": value} for _, value in DOLLARS])
    tagged = [[(Span(2, 5, 0), 0.9), (Span(13, 14, 0), 0.3)]]
    assert Extractor(task, lambda _: tagged).answers([("($250), fee $5",)], None).answers[0] == {"amount": None}


@pytest.mark.parametrize(("written", "value"), [("-$250.00", -250), ("($250.00)", None), ("$250 million", 250e6)])
def test_a_generated_figure_gets_the_texts_sign_and_scale(written, value):
    generated = Predictions(np.zeros((1, 0)), answers=np.array([{"amount": 250}]), likelihood=np.array([0.95]))
    found = extractor().answers([(f"A fee of $5 leaves {written}",)], generated)
    assert found.answers[0] == {"amount": value}


def test_a_cell_may_have_any_dash_as_its_minus():
    assert {number_of(f"{dash}4.5") for dash in DASHES} == {-4.5}


@pytest.mark.parametrize(
    ("example", "written", "value"),
    [
        *(
            (("$64.00 CR", -64), written, -250)
            for written in (
                "$250.00 credit",
                "$250 (Credit)",
                "$250 in credit",
                "Credit: $250",
                "a credit of $250",
                "03/12 Credit $250",
                "Debit $100 Credit $250",
                "$100 debit $250 credit",
            )
        ),
        *(
            (("$64.00 CR", -64), written, 250)
            for written in (
                "$250.00 debit",
                "a $250 credit card payment",
                "a $250 credit limit",
                "a line of credit of $250",
                "Debit $250 Credit $100",
                "$100 credit $250 debit",
            )
        ),
        (("64.00 Cr", -64), "250.00 credit", -250),
        (("$64.00 DR", -64), "$250.00 debit", -250),
        (("$64.00 credit", -64), "$250.00 CR", -250),
        (("$64.00 debit", -64), "$250.00 CR", 250),
        (("a $64 credit", 64), "$250.00 CR", None),
        (("Rs 7 CR", 70_000_000), "$250.00 credit", 250),
        (("$64.00", 64), "a $250 credit", 250),
        (("$64.00", 64), "a $250 debit", 250),
    ],
)
def test_credit_and_debit_share_the_convention_of_cr_and_dr(example, written, value):
    assert amount_in(SENTENCE.format(written), [*DOLLARS, example]) == value
