import pytest
from tiny import LABELS, TEXTS, wrap

from batchicl.task.sentences import SharedSentences, sentences
from batchicl.task.unlabelled import MAX_UNLABELLED, sample_of

THINGS = "jazz rock pop folk soul funk blues reggae opera techno".split()  # noqa: SIM905
FOOTER = "\n\nThis message is private. Delete it if it is not for you."


def as_read(texts, classes=2):
    found = SharedSentences.find([(text,) for text in texts], [(n % classes,) for n in range(len(texts))])
    return [found.without((text,))[0] for text in texts]


def test_sentences_end_at_stops_and_line_ends_and_keep_their_emoji():
    text = 'He said "Go." It costs 4.50, e.g.x! 🙂 \n\n--\nJo\n好。不好'
    expected = ['He said "Go."', "It costs 4.50, e.g.x! 🙂", "--", "Jo", "好。", "不好"]
    assert [text[start:end] for start, end in sentences(text)] == expected


@pytest.mark.parametrize("form", ["{}" + FOOTER, "Hello!\n{}", "{} Thanks!", "Hi.\n{}\nBest,\nJo"])
def test_what_all_the_examples_have_is_passed_over(form):
    texts = [f"Play {thing}." for thing in THINGS]
    assert as_read(list(map(form.format, texts))) == texts


def test_a_footer_of_some_of_each_class_or_between_lines_is_passed_over():
    texts = [f"Play {thing}.\nStatus: {n % 2}" for n, thing in enumerate(THINGS)]
    assert as_read([text.replace("\n", "\nSent by a robot\n") for text in texts[:4]] + texts[4:]) == texts


@pytest.mark.parametrize(
    ("endings", "classes"),
    [
        (["\nStatus: FAILED", "\nStatus: OK"] * 5, 2),
        (["\nBackup failed.", "\nBackup completed."] * 3 + [""] * 4, 2),
        (["\nIt failed.", "\nIt failed.", "\nIt ran."] * 3, 3),
        ([" Just kidding."] * 4 + [""] * 6, 2),
        (["\nIt broke."] * 2 + ["\nIt broke.", ""] * 4, 2),
    ],
)
def test_a_sentence_that_may_tell_the_class_stays(endings, classes):
    texts = [f"Play {thing}.{ending}" for thing, ending in zip(THINGS, endings, strict=False)]
    assert as_read(texts, classes) == texts


def test_a_sentence_stays_if_a_lone_example_lacks_it_or_it_tells_one_of_several_labels():
    texts = [(f"Job {thing} ran.\nBackup failed.",) for thing in THINGS[:6]] + [("Job x ran.",)]
    assert not any(SharedSentences.find(texts, [(0,), (1,)] * 3 + [(2,)]).of_fields)
    lines, sets = ["\nRefund me.", "\nI cannot log in."], [(0,), (1,), (0, 1)] * 3
    texts = [
        (f"{thing}.{''.join(lines[at] for at in given)}\nBye",) for thing, given in zip(THINGS, sets, strict=False)
    ]
    assert SharedSentences.find(texts, sets).of_fields == ({"Bye"},)


def test_lines_that_tell_the_class_only_together_stay():
    texts = ["On\nUp\nx", "On\nDown\nx", "Off\nDown\nx", "Off\nUp\nx"] * 2
    assert as_read(texts) == texts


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
