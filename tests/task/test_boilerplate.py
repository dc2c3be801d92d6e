import pytest
from tiny import LABELS, TEXTS, wrap

from batchicl.task.traffic import MAX_UNLABELLED, Boilerplate, sample_of

THINGS = "jazz rock pop folk soul funk blues reggae opera techno swing metal".split()  # noqa: SIM905
NAMES = "Ana Ben Carla Dev Eli Fay Gus Hana Ivo Jo Kim Lars".split()  # noqa: SIM905
EXAMPLES = [("put on a song",), ("louder",), ("is it raining",), ("will it snow",)]


def cleaned(texts, examples=EXAMPLES):
    boilerplate = Boilerplate.find([(text,) for text in texts], examples, [0, 0, 1, 1])
    return [boilerplate.without((text,))[0] for text in texts]


@pytest.mark.parametrize("end", ["", ".", "?"])
@pytest.mark.parametrize(
    "form",
    [
        "{text}\n\nThis email is confidential. If it is not for you, please delete it.",
        "{text} Sent from my iPhone",
        "{text} sent from my mobile phone",
        "Hi team, {text}",
        "Dear Sir or Madam,\n\nI hope that you are well. {text} Thanks!",
        "{text}\n-- \nKind regards,\n{name} Smith\nAcme Ltd",
        "{text} Best regards, {name}",
        "Ticket {number}: {text}",
        "[EXTERNAL] {text}",
        "{text}\nVisit www.example.com or write to help@example.com",
    ],
)
def test_boilerplate_goes_and_the_message_stays(form, end):
    texts = [f"{thing} {thing[::-1]}{end}" for thing in THINGS]
    full = [form.format(text=text, name=NAMES[n], number=n * 37) for n, text in enumerate(texts)]
    assert cleaned(full) == texts


def test_each_of_several_footers_goes():
    texts = [f"play {first} and {second}" for first in THINGS for second in THINGS[:3]]
    footers = ["\nSent from my phone", "\nDo not print this.", ""]
    assert cleaned([text + footers[n % 3] for n, text in enumerate(texts)]) == texts


@pytest.mark.parametrize("form", ["What is the weather in {}?", "Add {} to my playlist", "How to sum {} in Excel?"])
def test_what_is_typical_of_a_class_stays(form):
    texts = [form.format(thing) for thing in THINGS[:5]] + THINGS
    assert cleaned(texts) == texts


def test_a_phrase_stays_if_a_class_has_it_or_nothing_else_is_left():
    texts = [f"{thing}. Automatic alert" for thing in THINGS]
    assert cleaned(texts, [("a. Automatic alert",), *EXAMPLES[1:]]) == texts
    assert cleaned([*texts, "Automatic alert"])[-2:] == ["metal.", "Automatic alert"]


def test_a_short_message_after_boilerplate_is_no_signature():
    texts = [f"Hi {name}, thanks, my card broke" if name == "Jo" else f"thanks, {name}" for name in NAMES]
    assert "Hi Jo, my card broke" in cleaned(texts)


def test_the_sample_is_bounded_distinct_and_the_same_in_any_order():
    texts = [(str(n % 9000),) for n in range(20_000)]
    sample = sample_of([*texts, (" ",)])
    assert len(set(sample)) == len(sample) == MAX_UNLABELLED
    assert sample == sample_of(reversed(texts))


def test_bad_unlabelled_texts_are_refused_before_any_work(lm, inputs_of):
    with inputs_of(lm) as calls:
        for options, message in (
            ({"unlabelled": "a text"}, "unlabelled must be a list"),
            ({"unlabelled": ["a", None]}, r"unlabelled\[1\] is missing"),
            ({"unlabelled": ["a"], "kind": "generation"}, "for classification"),
        ):
            with pytest.raises(ValueError, match=message):
                wrap(lm).fit(TEXTS, LABELS, **options)
    assert not calls
