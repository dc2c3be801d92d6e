"""The thread that fits the model to the labels so far, chooses the next rows, and judges it."""

import threading
import traceback
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from batchicl.app.labelling.disagreements import find_disagreements
from batchicl.app.labelling.labels_file import InputRow
from batchicl.app.labelling.session import Session, TopicCard
from batchicl.app.summaries.topics import clusters
from batchicl.prediction.predictions import Predictions
from batchicl.task.span_counting import moved_spans
from batchicl.task.task import Task, text_key
from batchicl.task.unlabelled import RANDOM_ONE_IN

if TYPE_CHECKING:
    from batchicl.app.labelling.row_chooser import RowChooser

# These constants are rough choices that keep each round short, not tuned.

# Each round chooses this many rows, and guesses their labels.
ROWS_AHEAD = 16
# The estimate of quality reads this many unlabelled rows.
UNLABELLED_ROWS = 48
# The sample to choose from grows by this much each round, so that the first guesses need not wait for all of it.
SAMPLE_STEP = 200
# The topics of the whole file are found in this many rows.
TOPIC_ROWS = 400
_SHOWN_OF_QUALITY = ("measure", "accuracy", "interval", "rows", "is_too_early", "advice")


class BackgroundLearner(threading.Thread):
    """A thread that learns from a session's labels whenever they change.

    The model is loaded in the thread, so that the page does not wait. `saved` is any task that was saved with it.
    """

    def __init__(
        self, session: Session, load_model: Callable[[], Any], instruction: str | None, saved: Task | None = None
    ) -> None:
        super().__init__(daemon=True)
        self._session = session
        self._load_model = cache(load_model)
        self._instruction = instruction
        self._saved = saved
        self._sample_rows = 0
        self._new_topics: list[clusters.Topic] = []

    def run(self) -> None:
        session = self._session
        learned = -1
        while True:
            with session.lock:
                while session.version == learned:
                    session.lock.wait()
                learned = session.version
            try:
                self._learn(self._load_model())
            except Exception as error:  # labelling can go on without a model
                session.status = f"The model has stopped, so rows come at random: {error}"
                if not isinstance(error, ValueError | OSError | MemoryError):
                    traceback.print_exc()

    def _learn(self, model: Any) -> None:
        from batchicl.app.labelling import selection
        from batchicl.app.labelling.quality import quality
        from batchicl.app.labelling.row_chooser import RowChooser

        session = self._session
        chooser = RowChooser(model)
        file = session.file
        records = file.records
        with warnings.catch_warnings(action="ignore"):  # each would be given again at every answer
            task = file.read_task(self._instruction, known=self._taught_task())
        keys = list(file.rows)
        texts = [row.text for row in file.rows.values()]
        if not self._sample_rows:
            self._offer_disagreements(model)
            self._look_for_new_topics(chooser, self._saved or task)
        session.status = "Choosing rows" if self._sample_rows else "Reading a sample of the file. You can go on."
        self._sample_rows = min(self._sample_rows + SAMPLE_STEP, selection.SAMPLE_ROWS)
        skipped = list(map(file.text_of, records))
        picks = chooser.choose_rows(texts, ROWS_AHEAD, task, skipped, self._sample_rows, self._new_topics)
        ahead = session.take_picks({keys[at]: is_random for at, is_random in picks})
        if task is None:
            self._offer_topics(chooser)
            session.status = "The model starts to learn once there are two classes and two answers."
            session.quality = {}
            return
        session.status = f"Learning from {_count_labels(task)}"
        # Picked rows say nothing of the classes' shares.
        predictor = model.fit_task(task.with_domain(prior="balanced" if task.kind.single_label else None)).predictor_
        guesses = _guesses(predictor.predict([file.rows[key].text for key in ahead]), task)
        if task.kind.has_spans:  # the model reads a text stripped, and the page shows it as it is
            for at, key in enumerate(ahead):
                text = file.rows[key].text
                (as_read,) = task.read_texts([text])
                guesses[at] = moved_spans(as_read[0], text[0], guesses[at])
        session.take_guesses(dict(zip(ahead, guesses, strict=True)))
        found = quality(model, texts[-UNLABELLED_ROWS:])
        session.quality = {name: getattr(found, name) for name in _SHOWN_OF_QUALITY} if found.rows else {}
        # A row's strongest doubt comes first, and so is taken last.
        doubts = {text_key(task.texts[each.example]): each.reason for each in found.suspects[::-1]}
        session.take_doubts(doubts, records)
        self._offer_topics(chooser)
        session.status = f"Learned from {_count_labels(task)}"

    def _taught_task(self) -> Task | None:
        """Return the saved task if it has a teacher's labels, so that the page's labels are added to those.

        Once one of its classes is renamed or deleted on the page, its examples would contradict the page's.
        """
        task = self._saved
        if task is None or not task.has_taught_examples:
            return None
        classes = self._session.classes
        if any(classes.spell(name) not in classes.names for name in task.classes):
            return None
        if self._instruction is None:
            return task
        spec = replace(task.spec, instruction=self._instruction)
        return task.with_examples(task.texts, task.labels, spec, task.origins)

    def _offer_disagreements(self, model: Any) -> None:
        """List the teacher's labels that the saved model contradicts. It is done once, so that the list keeps still."""
        if self._saved is None or not self._saved.has_taught_examples:
            return
        self._session.status = "Comparing the teacher's labels with the model's answers. You can go on."
        self._session.take_disagreements(find_disagreements(model.fit_task(self._saved).predictor_))

    def _look_for_new_topics(self, chooser: "RowChooser", task: Task | None) -> None:
        """Where the examples so far are from another file, offer the topics that none of their classes fits."""
        session = self._session
        if task is None or (task.kind, len(task.template.fields)) != (session.kind, len(session.file.fields)):
            return
        session.status = "Looking for new topics. You can go on."
        self._new_topics = session.file.find_new_topics(chooser, task)

    def _offer_topics(self, chooser: "RowChooser") -> None:
        """Fill the Topics tab, once: with any new topics, and then with those of the whole file."""
        session = self._session
        if session.topics is not None or session.kind.has_spans:
            return
        session.status = "Looking for topics. You can go on."
        keys = list(session.file.rows)
        new = [
            TopicCard(each.words, each.shares[None], [keys[at] for at in each.to_label]) for each in self._new_topics
        ]
        taken = {key for card in new for key in card.keys}
        others = _find_topics(chooser, dict(islice(session.file.rows.items(), TOPIC_ROWS)))
        session.topics = new + [card._replace(keys=[key for key in card.keys if key not in taken]) for card in others]


def _count_labels(task: Task) -> str:
    taught = sum(origin.is_taught for origin in task.origins)
    if taught:
        return f"{len(task) - taught} labels of yours, and {taught} of a teacher"
    return f"{len(task)} labels"


def _find_topics(chooser: "RowChooser", rows: dict[str, InputRow]) -> list[TopicCard]:
    """Cluster some rows. Those that are kept for drawing at random are never offered as a topic's."""
    keys, texts = list(rows), [row.text for row in rows.values()]
    if len(texts) < clusters.MIN_TEXTS:
        return []
    found = clusters.cluster(texts, chooser.embed_sample(texts))
    sizes = np.bincount(found.members, [row.copies for row in rows.values()])
    cards = []
    for topic in np.argsort(-sizes, kind="stable").tolist():
        typical = [keys[at] for at in found.rank_typical(topic) if at % RANDOM_ONE_IN]
        if typical:
            cards.append(TopicCard(found.find_words(topic), float(sizes[topic] / sizes.sum()), typical))
    return cards


def _guesses(table: Predictions, task: Task) -> list[list[dict[str, Any]]]:
    if table.spans is not None:
        return [list(spans or ()) for spans in table.spans]
    return [
        [{"label": str(task.classes[at]), "score": float(probabilities[at])} for at in np.flatnonzero(chosen)]
        for probabilities, chosen in zip(table.probabilities, table.chosen, strict=True)
    ]
