"""How a student is fitted to the answers that its teacher has given so far."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from batchicl.app.teaching.fine_tuning import fine_tuned
from batchicl.app.teaching.linear import MAX_CHARACTERS, LinearModel
from batchicl.app.teaching.lm_teacher import LMTeacher, agrees
from batchicl.app.teaching.regression import Regression
from batchicl.app.teaching.student_predictor import StudentPredictor, bare_spec, match_key
from batchicl.prediction.passages import PassageSelector
from batchicl.prediction.predictions import Predictions
from batchicl.prediction.predictor import Predictor
from batchicl.prediction.splitting import Splitter
from batchicl.saved.folder import bare_task
from batchicl.saved.schema import StudentRecord
from batchicl.task.indicators import indicator_matrix
from batchicl.task.template import Fields
from batchicl.utils.feature_cache import FeatureCache
from batchicl.utils.hashing import row_digest
from batchicl.utils.location import ModelRecord, is_hub_name

# The encoder's logits have this weight, and the tables' logits have the rest. Equal weights are a rough choice.
ENCODER_SHARE = 0.5
# The encoder reads only the texts that the tables are least sure of: so few that it would change this share of all
# answers by reading the others too. The share is a rough choice.
TIER_LOSS = 0.015
# This is added to the margin under which the encoder reads, so that rounding cannot lift a text that lies on it.
MARGIN_ALLOWANCE = 1e-3


class StudentFitter:
    """A fitter holds what all the students of one distillation share, and fits one to any list of taught texts."""

    def __init__(self, teacher: LMTeacher, pool: Sequence[Fields]) -> None:
        self.teacher = teacher
        model = teacher.predictor
        self.base_model = teacher.model.base_model
        if not is_hub_name(self.base_model.name):  # a path would tell of the user's machine
            self.base_model = ModelRecord(name="a local folder", revision=None)
        embeddings = teacher.model.token_embeddings()
        tokenizer = embeddings.copy_tokenizer()
        table = embeddings.look_up(np.arange(tokenizer.get_vocab_size()))
        self.regression = Regression(tokenizer, table, model.task.kind.multilabel)
        self.passages = PassageSelector([], Splitter.like(pool))
        self.task = bare_task(bare_spec(model.task))
        self.record = StudentRecord(
            agreement=0,
            held_out=0,
            teacher_answers=0,
            log_prior=model.log_prior.tolist(),
            class_sizes=list(model.task.sizes().values()),
            label_threshold=model.label_threshold,
            usual_lengths=list(self.passages.splitter.usual),
            exact_matches=_exact_matches(model),
            trained_rows=sorted({*map(row_digest, [*model.task.texts, *model.task.off_topic])}),
        )

    def fit_linear(self, taught: list[Fields]) -> StudentPredictor:
        """Fit a linear student to the teacher's answers for the `taught` texts, and to the user's examples."""
        tables = self.regression.fit(*self._training_rows(taught))
        return StudentPredictor(tables, self.record, self.task, self.base_model)

    def with_encoder(
        self,
        student: StudentPredictor,
        taught: list[Fields],
        others: list[Fields],
        spare: list[Fields],
        start: tuple[Any, Tokenizer],
    ) -> StudentPredictor:
        """Return a student that has a fine-tuned encoder beside its tables, or the given `student` if that fails.

        The encoder begins as `start`, and learns from the LM's answers for the `taught` texts. It then labels the
        `others`, as further rows for the tables. The `spare` texts teach neither, and show which texts need the
        encoder.
        """
        texts, probabilities, scope = self._training_rows(taught)
        progress = self.teacher.predictor.progress
        try:
            encoder = fine_tuned(*start, texts, probabilities, self.task.kind.multilabel, progress)
        except Exception as error:  # whatever the exporter raises, the finished student must not be lost
            warnings.warn(f"The student stays linear, since fine-tuning failed: {error!r:.200}", stacklevel=2)
            return student

        def join(tables: LinearModel, margin: float | None) -> StudentPredictor:
            """Return a student whose encoder reads the texts under the `margin`, or every text if that is None."""
            record = self.record.model_copy(update={"encoder_share": ENCODER_SHARE, "encoder_margin": margin})
            return StudentPredictor(tables, record, self.task, self.base_model, encoder)

        labeller = join(student.model, margin=None)
        others = labeller.deciding_parts([text for text in others if sum(map(len, text)) <= MAX_CHARACTERS])
        labelled = labeller.predict(others, scope=True)
        assert labelled.scope is not None
        tables = self.regression.fit(
            [*texts, *others], np.concatenate([probabilities, labelled.probabilities]), np.append(scope, labelled.scope)
        )
        by_tables = join(tables, margin=0).predict(spare)
        by_both = join(tables, margin=None).predict(spare)
        return join(tables, _choose_encoder_margin(by_tables, by_both))

    def _training_rows(self, taught: list[Fields]) -> tuple[list[Fields], np.ndarray, np.ndarray]:
        """Return texts, probabilities [texts, classes] and scopes [texts] to learn from.

        The teacher's answers come first, then the user's examples, and then the user's off-topic texts.
        """
        answers = self.teacher(taught)
        assert answers.scope is not None
        answered = np.flatnonzero(~np.isnan(answers.scope))
        messages = [self._message(taught[at]) for at in answered]

        support = self.teacher.predictor.support
        order = support.content_order()
        examples = [support.texts[at] for at in order]
        class_count = len(support.classes)
        labels = indicator_matrix([support.members[at] for at in order], range(class_count))

        off_topic = support.off_topic
        uniform = np.full((len(off_topic), class_count), 1 / class_count)

        texts = [*messages, *examples, *off_topic]
        probabilities = np.concatenate([answers.probabilities[answered], labels, uniform])
        scope = np.concatenate([answers.scope[answered], np.ones(len(examples)), np.zeros(len(off_topic))])
        return texts, probabilities, scope

    def _message(self, text: Fields) -> Fields:
        """Return a text without its greeting and footer, as the student will read it."""
        has_lines = any("\n" in value for value in text)
        if not has_lines or self.passages.splitter.is_long(text):
            return text
        return self.passages.best([text], self.teacher.predictor.score, FeatureCache())[0]


def _choose_encoder_margin(by_tables: Predictions, by_both: Predictions) -> float:
    """Return the tables' margin above which the encoder would change only `TIER_LOSS` of all answers."""
    is_changed = ~agrees(by_tables, by_both)
    changed_margins = np.sort(np.nan_to_num(by_tables.margins[is_changed]))[::-1]
    allowed = int(TIER_LOSS * len(by_tables))
    margin = float(changed_margins[allowed]) if allowed < len(changed_margins) else 0.0
    return margin + MARGIN_ALLOWANCE


def _exact_matches(model: Predictor) -> dict[str, tuple[int, ...]]:
    """Return each example's classes by the hash of its text. A text whose copies have different labels is left out."""
    labels_of = defaultdict(set)
    for texts in (model.task.texts, model.support.texts):  # with and without the sentences that all share
        for text, labels, origin in zip(texts, model.task.members, model.task.origins, strict=False):
            if not origin.is_taught:  # only a person's label settles a text's answer
                labels_of[match_key(text)].add(labels)
    return {key: labels.pop() for key, labels in sorted(labels_of.items()) if len(labels) == 1}
