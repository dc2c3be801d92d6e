"""An example stays an example when a mail program wraps it in a greeting and a footer."""

import pytest
from tiny import wrap

from batchicl.prediction.seen_texts import SeenTexts
from batchicl.task.task import Task

PROBLEMS = {"billing": "I was charged twice for order {}.", "login": "I cannot log in to account {} since Monday."}
TEXTS = [problem.format(number) for number in range(10, 25) for problem in PROBLEMS.values()]
LABELS = list(PROBLEMS) * 15


def wrapped(text):
    return f"Hi team,\n{text}\n\nSent from my iPhone"


def test_a_copy_is_seen_whichever_of_the_two_is_wrapped_and_another_message_is_not():
    plain = SeenTexts(Task.parse(TEXTS, LABELS), ())
    one_wrapped = SeenTexts(Task.parse([wrapped(TEXTS[0]), *TEXTS[1:]], LABELS), ())
    assert (wrapped(TEXTS[0]),) in plain and (TEXTS[0],) in one_wrapped
    for text in (wrapped("My parcel never came."), f"{TEXTS[0]}\nAlso, my parcel never came."):
        assert (text,) not in plain and (text,) not in one_wrapped


def test_wrapped_examples_neither_score_nor_calibrate_a_model_and_no_teacher_is_asked_about_them():
    model = wrap(aggregator="reader").fit(TEXTS, LABELS)
    copies = list(map(wrapped, TEXTS))
    with pytest.raises(ValueError, match="learned from"):
        model.score(copies, LABELS)
    with pytest.warns(UserWarning, match="Leaving out 30 calibration rows"), pytest.raises(ValueError, match="rows"):
        model.calibrate(copies, LABELS, precision=0.8)
    with pytest.raises(ValueError, match="nothing to ask"):
        model.learn_from(lambda texts: ["login"] * len(texts), copies)
