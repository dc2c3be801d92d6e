"""What a student takes from a fitted model: its answers, its examples, and its rules."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from batchicl.app.teaching.labelled_texts import LabelledTexts
from batchicl.app.teaching.lm_teacher import LMTeacher
from batchicl.app.teaching.regression import TrainingRows
from batchicl.app.teaching.student_predictor import match_key
from batchicl.prediction.passages import PassageSelector
from batchicl.prediction.predictor import Predictor
from batchicl.saved.schema import StudentRecord
from batchicl.task.indicators import indicator_matrix
from batchicl.task.template import Fields
from batchicl.utils.feature_cache import FeatureCache
from batchicl.utils.hashing import row_digest


def answer_rows(teacher: LMTeacher, texts: Sequence[Fields], passages: PassageSelector) -> TrainingRows:
    """Return the LM's answers for those of the texts that it can read."""

    def message_of(text: Fields) -> Fields:
        """Return a text without its greeting and footer, as the student will read it."""
        has_lines = any("\n" in value for value in text)
        if not has_lines or passages.splitter.is_long(text):
            return text
        return passages.best([text], teacher.predictor.score, FeatureCache())[0]

    answers = teacher(texts)
    assert answers.scope is not None
    answered = np.flatnonzero(~np.isnan(answers.scope))
    messages = [message_of(texts[at]) for at in answered.tolist()]
    return TrainingRows.of(messages, answers.probabilities[answered], answers.scope[answered])


def example_rows(model: Predictor, labelled: LabelledTexts | None = None) -> TrainingRows:
    """Return the model's examples with their weights, whoever labelled them, and then its off-topic texts.

    An example whose text is among the `labelled` ones is left to those.
    """
    support = model.support
    order = support.content_order()
    if labelled:
        relabelled = set(np.flatnonzero(labelled.has(model.task.texts)).tolist())
        order = [at for at in order if at not in relabelled]
    class_count = len(support.classes)
    origins = support.origins
    labels = indicator_matrix([support.members[at] for at in order], range(class_count))
    examples = TrainingRows.of(
        [support.texts[at] for at in order], labels, weights=[origins[at].weight for at in order]
    )
    uniform = np.full((len(support.off_topic), class_count), 1 / class_count)
    return examples.followed_by(TrainingRows.of(support.off_topic, uniform, scope=0))


def record_of(model: Predictor) -> StudentRecord:
    """Return the record of a student that keeps the model's prior, threshold and exact matches. It has no figures."""
    learned = [*model.task.texts, *model.task.off_topic]
    return StudentRecord.blank(len(model.task.classes)).with_changes(
        log_prior=model.log_prior.tolist(),
        class_sizes=list(model.task.sizes().values()),
        label_threshold=model.label_threshold,
        exact_matches=_exact_matches(model),
        trained_rows=sorted({*map(row_digest, [*learned, *map(model.task.shown, learned)])}),
    )


def _exact_matches(model: Predictor) -> dict[str, tuple[int, ...]]:
    """Return each example's classes by the hash of its text. A text whose copies have different labels is left out."""
    labels_of = defaultdict(set)
    for texts in (model.task.texts, model.support.texts):  # with and without the sentences that all share
        for text, labels, origin in zip(texts, model.task.members, model.task.origins, strict=False):
            if not origin.is_taught:  # only a person's label settles a text's answer
                labels_of[match_key(text)].add(labels)
    return {key: labels.pop() for key, labels in sorted(labels_of.items()) if len(labels) == 1}
