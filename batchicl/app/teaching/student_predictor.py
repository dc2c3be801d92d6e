"""The predictor of a student, and the files that it is saved in."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save
from tokenizers import Tokenizer

from batchicl.app.teaching.encoder import EncoderModel
from batchicl.app.teaching.linear import LinearModel
from batchicl.prediction.abstention import AbstentionThreshold
from batchicl.prediction.calibration import CalibrationSet
from batchicl.prediction.passages import PassageSelector
from batchicl.prediction.predictions import Scores
from batchicl.prediction.predictor import Predictor, Request
from batchicl.prediction.rules import ExactMatches
from batchicl.prediction.splitting import Splitter
from batchicl.saved.folder import ENCODER_TOKENIZER, STUDENT, STUDENT_ENCODER, STUDENT_TOKENIZER, SavedFolder
from batchicl.saved.migrate import migrate_tables
from batchicl.saved.schema import PrecisionTargetRecord, StudentRecord
from batchicl.task.inputs import format_list
from batchicl.task.languages import LanguageWatch
from batchicl.task.non_answers import NonAnswer, forms_among
from batchicl.task.prior import stated_shares
from batchicl.task.spec import TaskSpec
from batchicl.task.task import Task
from batchicl.task.template import Fields, default_template
from batchicl.utils.hashing import ROW_DIGITS, digest_of, row_digest, strings_digest
from batchicl.utils.location import ModelRecord

LABELLED_ROWS = "labelled_rows"
"""This array holds the `row_digest` of each labelled text that a student learned from, as a number."""


class StudentPredictor(Predictor):
    """A predictor that scores texts with a student's tables, and with any encoder where the tables are unsure.

    Its `task` has no examples but corrections. A correction holds for its exact text, and changes no table.
    """

    def __init__(
        self,
        model: LinearModel,
        record: StudentRecord,
        task: Task,
        base_model: ModelRecord,
        encoder: EncoderModel | None = None,
    ) -> None:
        super().__init__(task, passages=False)
        self.model = model
        self.base_model = base_model
        self.label_threshold = record.label_threshold
        self.encoder = encoder
        self.record = record
        corrections = task.as_shown.texts
        self._matches = record.exact_matches | dict(zip(map(match_key, corrections), task.members, strict=True))
        # Without `notes.with_notes`, a student cannot know that "no" has no class, or what language is new.
        saved_forms = model.arrays.get("non_answers", [NonAnswer.EMPTY.value])
        labelled_corrections = compress(corrections, task.members)
        self.non_answers = NonAnswer(int(saved_forms[0])) & ~forms_among(labelled_corrections)
        languages = bytes(model.arrays.get("languages", b"")).decode()
        self.languages = LanguageWatch(languages.split)
        self.passages = PassageSelector([], Splitter(tuple(record.usual_lengths)))
        self.exact_matches = ExactMatches(self._matches.items(), match_key)
        self.trained_rows = frozenset([*record.trained_rows, *map(row_digest, task.texts)])
        target = record.precision_target
        if target:
            # The threshold was set under the teacher's prior.
            threshold = AbstentionThreshold(**target.model_dump()) if task.prior is None else None
            self.calibration = CalibrationSet(target.precision, threshold=threshold)

    @classmethod
    def load(cls, saved: SavedFolder) -> "StudentPredictor":
        """Read the student that a folder holds."""
        assert saved.config.student and saved.task is not None
        tokenizer = Tokenizer.from_buffer(saved.content(STUDENT_TOKENIZER))
        model = LinearModel(migrate_tables(saved.tensors(STUDENT, "numpy")), tokenizer, tokenizer.get_vocab_size())
        encoder = None
        if saved.config.student.encoder_share:
            encoder_tokenizer = Tokenizer.from_buffer(saved.content(ENCODER_TOKENIZER))
            encoder = EncoderModel(saved.content(STUDENT_ENCODER), encoder_tokenizer)
        return cls(model, saved.config.student, saved.task, saved.config.base_model, encoder)

    def write(self, folder: Path, include_examples: bool) -> dict[str, Any]:
        """Write the student's files into the folder, and return its config's fields, as a `saved.writing.Writer`."""
        threshold = self.abstention_threshold()
        target = threshold and PrecisionTargetRecord(**asdict(threshold))
        arrays = {name: np.ascontiguousarray(array) for name, array in self.model.arrays.items()}
        if not include_examples:
            arrays.pop(LABELLED_ROWS, None)
        (folder / STUDENT).write_bytes(save(arrays))
        (folder / STUDENT_TOKENIZER).write_text(self.model.tokenizer.to_str(), encoding="utf-8")
        if self.encoder:
            (folder / STUDENT_ENCODER).write_bytes(self.encoder.graph)
            (folder / ENCODER_TOKENIZER).write_text(self.encoder.tokenizer.to_str(), encoding="utf-8")
        changes: dict[str, Any] = {"precision_target": target, "has_labelled_rows": LABELLED_ROWS in arrays}
        if not include_examples:
            changes |= {"exact_matches": {}, "trained_rows": []}
        return {
            "base_model": self.base_model,
            "task": bare_spec(self.task),
            "student": self._corrected_record().with_changes(**changes),
        }

    def with_arrays(self, arrays: Mapping[str, np.ndarray]) -> "StudentPredictor":
        """Return a copy that keeps these arrays beside its tables."""
        model = LinearModel({**self.model.arrays, **arrays}, self.model.tokenizer, self.model.vocabulary)
        other = StudentPredictor(model, self.record, self.task, self.base_model, self.encoder)
        other.progress = self.progress
        return other.with_calibration(self.calibration)

    @property
    def trained_rows(self) -> frozenset[str]:
        """The digests of the examples, the corrections and the labelled texts that the student learned from."""
        return self._example_rows | self._labelled_rows

    @trained_rows.setter
    def trained_rows(self, digests: frozenset[str]) -> None:
        self._example_rows = digests

    @cached_property
    def _labelled_rows(self) -> frozenset[str]:
        """The digests of the labelled texts. There may be a million, so they stay numbers until they are needed."""
        numbers = self.model.arrays.get(LABELLED_ROWS, np.zeros(0, int))
        return frozenset(f"{number:0{ROW_DIGITS}x}" for number in numbers.tolist())

    def refit(self, task: Task) -> "StudentPredictor":
        """Return the same student with the task's corrections and prior."""
        self.check_task(task)
        other = StudentPredictor(self.model, self.record, task, self.base_model, self.encoder)
        other.progress = self.progress
        other.languages = self.languages
        return other

    def check_task(self, task: Task) -> None:
        if new := [label for label in task.classes if label not in self.task.classes]:
            raise ValueError(
                f"A student cannot learn a new class ({format_list(new)}). Add it to the teacher or to the labels, "
                "and make a new student."
            )

    def identity(self) -> dict[str, Any]:
        dense = self.model.arrays["dense"].tolist()
        record = self._corrected_record().model_dump(exclude={"has_labelled_rows"})
        return self.task.identity() | {"the model": digest_of(record, dense)}

    def score(self, texts: Sequence[Fields], details: bool = False) -> Scores:
        scores = self.model(texts, details)
        logits = scores.logits
        if self.encoder:
            limit = np.inf if self.record.encoder_margin is None else self.record.encoder_margin
            unsure = np.flatnonzero(self._table(scores, Request()).margins < limit).tolist()
            if unsure:
                share = self.record.encoder_share
                by_encoder = self.encoder([texts[row] for row in unsure])
                logits[unsure] = (1 - share) * logits[unsure] + share * by_encoder
        return scores._replace(logits=logits - self.record.log_prior)

    def score_by_passages(self, texts: Sequence[Fields], details: bool = False) -> Scores:
        is_split = self._are_split(texts)
        if not is_split.any():
            return self.score(texts, details)
        split_texts = [texts[row] for row in np.flatnonzero(is_split).tolist()]
        whole_texts = [texts[row] for row in np.flatnonzero(~is_split).tolist()]
        parts = []
        if split_texts:
            parts.append(super().score_by_passages(split_texts, details))
        if whole_texts:
            parts.append(self.score(whole_texts, details))
        scored_order = np.argsort(~is_split, kind="stable")
        return Scores.join(parts, np.argsort(scored_order))

    @cached_property
    def log_prior(self) -> np.ndarray:
        if self.task.kind.single_label and self.task.prior == "examples":
            sizes = dict(zip(self.task.classes, np.maximum(self.record.class_sizes, 1), strict=True))
            return np.log(np.array(stated_shares("examples", sizes)))
        return super().log_prior if self.task.prior else np.array(self.record.log_prior)

    def _corrected_record(self) -> StudentRecord:
        return self.record.with_changes(exact_matches=self._matches, trained_rows=sorted(self._example_rows))

    def _are_split(self, texts: Sequence[Fields]) -> np.ndarray:
        """Mark the texts [texts] that are read by passage.

        Judging the sentences of one short line would cost ten times as much as scoring it.
        """
        assert self.passages is not None
        is_split = np.zeros(len(texts), bool)
        for field, values in enumerate(zip(*texts, strict=True)):
            limit = self.passages.splitter.limit(field)
            is_split |= [len(value) > limit or "\n" in value for value in values]
        return is_split


def match_key(text: Fields) -> str:
    """Return the hash under which a student keeps the label of an exact text."""
    return strings_digest(text)[:ROW_DIGITS]


def bare_spec(task: Task) -> TaskSpec:
    """Return a task's spec with none of the user's wording but the names of the classes, levels, fields and columns."""
    template = default_template(task.template.fields, task.kind.answer_title)
    return TaskSpec(
        task.kind.name, "", template, {}, classes=task.classes, columns=task.spec.columns, levels=task.spec.levels
    )
