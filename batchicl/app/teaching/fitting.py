"""How a student is fitted to some rows, whether an LM answered them or they came with labels."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import Tokenizer

from batchicl.app.teaching.fine_tuning import fine_tuned
from batchicl.app.teaching.linear import MAX_CHARACTERS, LinearModel
from batchicl.app.teaching.lm_teacher import agrees
from batchicl.app.teaching.regression import Regression, TrainingRows
from batchicl.app.teaching.student_predictor import StudentPredictor, bare_spec
from batchicl.prediction.passages import PassageSelector
from batchicl.prediction.predictions import Predictions
from batchicl.saved.folder import bare_task
from batchicl.saved.schema import StudentRecord
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.utils.location import ModelRecord, is_hub_name

if TYPE_CHECKING:
    from batchicl.lm_model import LMModel

# The encoder's logits have this weight, and the tables' logits have the rest. Equal weights are a rough choice.
ENCODER_SHARE = 0.5
# The encoder reads only the texts that the tables are least sure of: so few that it would change this share of all
# answers by reading the others too. The share is a rough choice.
TIER_LOSS = 0.015
# This is added to the margin under which the encoder reads, so that rounding cannot lift a text that lies on it.
MARGIN_ALLOWANCE = 1e-3


class StudentFitter:
    """A fitter holds what all the students of one run share, and fits one to any rows.

    The `model` lends its tokenizer and its input embeddings, and need not be fitted.
    """

    def __init__(self, model: "LMModel", task: Task, record: StudentRecord, passages: PassageSelector) -> None:
        self.base_model = model.base_model
        if not is_hub_name(self.base_model.name):  # a path would tell of the user's machine
            self.base_model = ModelRecord(name="a local folder", revision=None)
        embeddings = model.token_embeddings()
        tokenizer = embeddings.copy_tokenizer()
        table = embeddings.look_up(np.arange(tokenizer.get_vocab_size()))
        self.regression = Regression(tokenizer, table, task.kind.multilabel)
        self.task = bare_task(bare_spec(task))
        self.record = record.with_changes(usual_lengths=list(passages.splitter.usual))
        self.progress = model.progress

    def fit_linear(self, rows: TrainingRows) -> StudentPredictor:
        """Fit a linear student to the rows."""
        return StudentPredictor(self.regression.fit(rows, self.progress), self.record, self.task, self.base_model)

    def with_new_tables(self, student: StudentPredictor, rows: TrainingRows) -> StudentPredictor:
        """Return the student with tables that are fitted to these rows. Any encoder stays as it is."""
        tables = self.regression.fit(rows, self.progress)
        return StudentPredictor(tables, student.record, self.task, self.base_model, student.encoder)

    def with_encoder(
        self,
        student: StudentPredictor,
        rows: TrainingRows,
        others: Sequence[Fields],
        spare: Sequence[Fields],
        start: tuple[Any, Tokenizer],
    ) -> StudentPredictor:
        """Return a student that has a fine-tuned encoder beside its tables, or the given `student` if that fails.

        The encoder begins as `start`, and learns from the `rows`. It then labels any `others`, and the tables learn
        again from those and the `rows`. The `spare` texts teach neither, and show which texts need the encoder.
        """
        try:
            encoder = fine_tuned(*start, rows, self.task.kind.multilabel, self.progress)
        except Exception as error:  # whatever the exporter raises, the finished student must not be lost
            warnings.warn(f"The student stays linear, since fine-tuning failed: {error!r:.200}", stacklevel=2)
            return student

        def join(tables: LinearModel, margin: float | None, share: float = ENCODER_SHARE) -> StudentPredictor:
            """Return a student whose encoder reads the texts under the `margin`, or every text if that is None."""
            record = self.record.with_changes(encoder_share=share, encoder_margin=margin)
            return StudentPredictor(tables, record, self.task, self.base_model, encoder)

        tables = student.model
        if others:
            labeller = join(tables, margin=None, share=1)  # the tables' own answers would teach them nothing new
            others = labeller.deciding_parts([text for text in others if sum(map(len, text)) <= MAX_CHARACTERS])
            labelled = labeller.predict(others, scope=True)
            rows = rows.followed_by(TrainingRows.of(others, labelled.probabilities, labelled.scope))
            tables = self.regression.fit(rows, self.progress)
        by_tables = join(tables, margin=0).predict(spare)
        by_both = join(tables, margin=None).predict(spare)
        return join(tables, _choose_encoder_margin(by_tables, by_both))


def _choose_encoder_margin(by_tables: Predictions, by_both: Predictions) -> float:
    """Return the tables' margin above which the encoder would change only `TIER_LOSS` of all answers."""
    is_changed = ~agrees(by_tables, by_both)
    changed_margins = np.sort(np.nan_to_num(by_tables.margins[is_changed]))[::-1]
    allowed = int(TIER_LOSS * len(by_tables))
    margin = float(changed_margins[allowed]) if allowed < len(changed_margins) else 0.0
    return margin + MARGIN_ALLOWANCE
