"""What a student keeps beside its tables, since only the texts that it learned from can show it."""

from itertools import compress

import numpy as np

from batchicl.app.teaching.labelled_texts import LabelledTexts
from batchicl.app.teaching.student_predictor import LABELLED_ROWS, StudentPredictor
from batchicl.prediction.predictor import Predictor
from batchicl.task.languages import languages_of
from batchicl.task.non_answers import ALL_FORMS, forms_without_class


def with_notes(
    student: StudentPredictor, teacher: Predictor | None, labelled: LabelledTexts | None
) -> StudentPredictor:
    """Return the student with its texts' languages, the forms of text that have no class, and the labelled digests."""
    languages = set[str]()
    non_answers = ALL_FORMS
    notes = {}
    if teacher:
        languages.update(teacher.languages.known)
        non_answers &= teacher.non_answers
    if labelled:
        languages.update(languages_of(labelled.texts))
        non_answers &= forms_without_class(list(compress(labelled.texts, labelled.members)))
        notes[LABELLED_ROWS] = np.unique(labelled.digests)
    notes["non_answers"] = np.array([non_answers.value])
    notes["languages"] = np.array(list(" ".join(sorted(languages)).encode()), np.uint8)
    return student.with_arrays(notes)
