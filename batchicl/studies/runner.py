"""The link between `evaluate` and a model: it fits the model, with a given aggregator, for each cell."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from batchicl.aggregators import Aggregator
from batchicl.aggregators.base import identity_of
from batchicl.data.labelled import as_known
from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.lm_model import LMModel
from batchicl.studies.baselines import ZeroShot
from batchicl.studies.cells import Method, Predict, RunResult, run_cell
from batchicl.studies.methods import BASELINES
from batchicl.task.classes import default_wording
from batchicl.task.prior import Prior
from batchicl.utils.hashing import digest_of

# By default, a generated answer may have at least this many tokens. It is a rough choice, not tuned.
MIN_NEW_TOKENS = 64
# The sequential context keeps one part in this many of the window for the answer, so no method is allowed more.
ANSWER_WINDOW_DIVISOR = 8


@dataclass(frozen=True)
class FitExtras:
    """These options of `evaluate` say what `fit` is given beside the examples."""

    unlabelled: int
    off_topic: int
    prior: Prior | None
    descriptions: bool

    def keywords(self, task: TaskData, test_rows: int) -> dict[str, Any]:
        """Return the keywords of `fit` for a task. Off-topic texts come from after the `test_rows` that are in use."""
        if not task.kind.has_classes:
            return {}
        keywords: dict[str, Any] = {"unlabelled": task.pool().texts[: self.unlabelled]}
        if self.descriptions:
            wordings = {label: default_wording(label) for label in task.train.classes()}
            keywords["descriptions"] = wordings | dict(task.descriptions)
        if task.kind.single_label:
            spare_rows = zip(task.test.texts[test_rows:], task.test.labels[test_rows:], strict=True)
            keywords["off_topic"] = [text for text, label in spare_rows if label is None][: self.off_topic]
            keywords["prior"] = self._prior_for(task)
        return {name: value for name, value in keywords.items() if value}

    def _prior_for(self, task: TaskData) -> Prior | None:
        """Return the prior, with any labels in it spelled as the task spells them."""
        if not isinstance(self.prior, Mapping):
            return self.prior
        labels = as_known([*self.prior], task.train.classes())
        return dict(zip(labels, self.prior.values(), strict=True))


class Runner:
    """A runner computes cells with one model, and never computes the same cell twice."""

    def __init__(
        self,
        model: LMModel,
        max_new_tokens: int | None,
        rows: int,
        folder: Path | None,
        wrong_labels: float,
        extras: FitExtras,
    ) -> None:
        self._model = model
        self._rows = rows
        self._folder = folder
        self._wrong_labels = wrong_labels
        self._extras = extras
        self._done: dict[Any, RunResult] = {}

        about_engine = model.engine.about()
        engine_identity = model.engine.identity()
        self._token_limit = about_engine.pop("window") // ANSWER_WINDOW_DIVISOR
        self._max_new_tokens = None if max_new_tokens is None else min(max_new_tokens, self._token_limit)
        about_model = {
            "batchicl": version("batchicl"),
            **about_engine,
            "weights": engine_identity["the model"],
            "max_new_tokens": self._max_new_tokens,
        }
        self._identity = digest_of(about_model, engine_identity, model.engine.offers_int8, model.saved_spec)
        self.about = about_model | vars(extras)
        """This dict describes the model and the options, for the report."""

    def run(
        self, title: str, aggregator: Aggregator, task: TaskData, shots: int, draw: int, shuffled: bool = False
    ) -> RunResult:
        """Return an aggregator's result on one draw of a task, under the given title."""
        keywords = self._keywords_for(aggregator, task)
        identity = self._identity, identity_of(aggregator), digest_of(repr(keywords))
        key = identity, task.name, shots, draw, shuffled
        if key not in self._done:  # the key lacks the title, so the plain and the calibrated prompt share their passes
            method = Method(
                name=title,
                identity=identity,
                fit=partial(self._fit, aggregator, keywords),
                uses_examples=not isinstance(aggregator, ZeroShot),
                shuffles_labels=shuffled,
                described=tuple(keywords.get("descriptions", ())),
            )
            self._done[key] = run_cell(method, task, shots, draw, self._rows, self._folder, self._wrong_labels)
        return replace(self._done[key], method=title)

    def _keywords_for(self, aggregator: Aggregator, task: TaskData) -> dict[str, Any]:
        """Return the extra keywords of `fit` that the aggregator takes."""
        taken = {"unlabelled", *aggregator.extras}
        if not isinstance(aggregator, tuple(BASELINES.values())):
            taken.add("prior")
        return {name: value for name, value in self._extras.keywords(task, self._rows).items() if name in taken}

    def _fit(self, aggregator: Aggregator, keywords: dict[str, Any], task: TaskData, examples: Rows) -> Predict:
        model = self._model.with_aggregator(aggregator)
        options = task.fit_options
        if not examples:  # the template must then name the text's fields, which the examples would have shown
            options["template"] = task.task(task.train).spec.template
        model.fit(examples.texts, examples.given_labels, **options, **keywords)
        predictor = model.predictor_
        if task.kind.has_classes:
            return partial(predictor.predict, scope="off_topic" in aggregator.extras)

        tokens = self._max_new_tokens
        if not tokens:
            wanted = max(predictor.bound.room_to_answer, MIN_NEW_TOKENS)
            tokens = min(wanted, self._token_limit)
        return lambda texts: predictor.predict(texts, max_new_tokens=tokens).strings()
