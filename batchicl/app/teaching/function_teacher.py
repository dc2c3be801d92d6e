"""Any function from texts to labels, as a teacher."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from batchicl.app.teaching.briefing import Answer, Brief, Question, TeacherFunction
from batchicl.task.inputs import WrongTypeError, as_list, format_list, is_missing
from batchicl.task.origins import PERSON
from batchicl.task.spelling import label_key
from batchicl.task.template import as_given


class FunctionTeacher:
    """This gives a function the texts as `fit` takes them, and turns the labels that it returns into answers."""

    reads_examples = False

    def __init__(self, function: TeacherFunction) -> None:
        if not callable(function):
            raise WrongTypeError(
                f"A teacher is a ChatTeacher, or a function from a list of texts to labels, not {function!r:.60}."
            )
        self._function = function
        self._strangers: list[Any] = []  # the labels that were none of the classes
        name = getattr(function, "__name__", type(function).__name__)
        self.name = name if name.isidentifier() and name != PERSON else "teacher"

    def announce(self, brief: Brief, candidates: Sequence[Question], calls: int) -> str:
        """Return nothing to announce, since only the function knows where it sends the texts."""
        return ""

    @contextmanager
    def one_warning(self) -> Iterator[None]:
        """Warn at the end of this context of any labels that were none of the classes."""
        yield
        if self._strangers:
            shown = format_list(list(dict.fromkeys(f"{label!r:.40}" for label in self._strangers)))
            count = len(self._strangers)
            warnings.warn(
                f"Leaving out {count} of the teacher's answers, which are not among the classes: {shown}.", stacklevel=5
            )

    def ask(self, brief: Brief, questions: Sequence[Question]) -> list[Answer]:
        """Call the function. A label that is none of the classes counts as no answer."""
        texts = [as_given(brief.fields, question.text) for question in questions]
        labels = as_list(self._function(texts), "The teacher's result")
        if len(labels) != len(texts):
            raise ValueError(f"The teacher was given {len(texts)} texts, but returned {len(labels)} labels.")

        # A class may be named by its label or its wording, in any letter case. An exact label comes first.
        index_of = {label_key(wording): index for index, wording in enumerate(brief.wordings)}
        index_of |= {label_key(label): index for index, label in enumerate(brief.classes)}
        exact_index_of = {label: index for index, label in enumerate(brief.classes)}
        answers: list[Answer] = []
        for label in labels:
            names = _names_in(label)
            indices = [exact_index_of.get(name, index_of.get(label_key(name))) for name in names or ()]
            known = {index for index in indices if index is not None}
            if names is None or (not names and not brief.multilabel):
                answers.append(None)
            elif None in indices or (len(known) > 1 and not brief.multilabel):
                self._strangers.append(label)
                answers.append(None)
            else:
                answers.append(tuple(sorted(known)))
        return answers


def _names_in(label: Any) -> list[Any] | None:
    """Return the one or several names in a teacher's label, or None if it gave no label."""
    if isinstance(label, dict):
        return [str(label)]
    if hasattr(label, "tolist"):  # a NumPy value or array, or a tensor
        label = label.tolist()
    if isinstance(label, list | tuple | set | frozenset):
        return [name if isinstance(name, str | int | float) else str(name) for name in label]
    return None if is_missing(label) else [label]
