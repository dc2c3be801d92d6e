"""The one detector of topics that no class fits, for summaries, long jobs and the choice of rows to label."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from batchicl.app.summaries.topics.branches import Branches, unit_length
from batchicl.app.summaries.topics.clusters import Topic, Topics, reduce
from batchicl.app.summaries.topics.novelty import FEWEST_TEXTS, Evidence, Readings
from batchicl.app.summaries.topics.topic_sample import FIRST_PERIOD, FITTED_ON, SampledRow, TopicSample, choose_rows
from batchicl.prediction.predictions import Predictions
from batchicl.prediction.predictor import Predictor
from batchicl.task.copies import pattern_of
from batchicl.task.template import Fields
from batchicl.utils.hashing import text_number
from batchicl.utils.progress import no_bars

# Topics are looked for in a sample, and other rows join them afterwards. Its cost grows with the square of its size.
SAMPLE_ROWS = 3_000
# With fewer distinct texts than this, no topics are looked for.
MIN_TEXTS = 50
# A branch with more than this share of the texts is no candidate.
LARGEST_SHARE = 0.4
# The sentence encoder's embeddings have this weight against the model's own points. It was chosen on tuning tasks.
ENCODER_WEIGHT = 0.7
# Texts are compared with at most this many examples, which bounds the encoder's time.
MOST_EXAMPLES = 1_000
# A row outside the sample joins the topic that most of this many neighbours have.
VOTERS = 5
# A branch is a part of an earlier topic if their centres have this cosine, and its evidence is over so many nats.
SAME_TOPIC = 0.5
LEAST_FOR_PART = -2.0
# At the end of a job, each topic is named by this many words.
REMARK_WORDS = 4

Locate = Callable[[Sequence[Fields], Predictions], np.ndarray]


@dataclass(frozen=True)
class NewTopics:
    """The topics of a sample, and the means to tell which other rows belong to them."""

    sample: TopicSample
    points: np.ndarray  # [texts, components]
    regions: np.ndarray
    """The topic [texts] in whose branches each text lies, from 0, or -1 for none."""
    first_periods: np.ndarray
    """The period in which each topic begins [topics]. Earlier rows only resemble the topic."""
    reasons: list[list[str]]
    locate: Locate

    @cached_property
    def region_of(self) -> dict[Fields, int]:
        """The `regions`, by the `pattern_of` each sampled text."""
        return dict(zip(map(pattern_of, self.sample.texts), self.regions.tolist(), strict=True))

    def assign(self, texts: Sequence[Fields], table: Predictions, periods: np.ndarray) -> np.ndarray:
        """Return each row's topic [texts].

        It is that of its text in the sample, or else the one that most of its neighbours have.
        """
        known = [self.region_of.get(pattern_of(text)) for text in texts]
        regions = np.array([-1 if region is None else region for region in known])
        others = [row for row, region in enumerate(known) if region is None and row not in table.errors]
        if others:
            cosines = self.locate([texts[row] for row in others], table.take(others)) @ self.points.T
            votes = np.sort(self.regions[np.argpartition(-cosines, VOTERS)[:, :VOTERS]], 1)
            middle = votes[:, VOTERS // 2]
            regions[others] = np.where((votes == middle[:, None]).sum(1) > VOTERS // 2, middle, -1)
        is_too_early = (periods >= FIRST_PERIOD) & (periods < self.first_periods[regions])
        return np.where(is_too_early, -1, regions)

    def describe(self, assigned: np.ndarray) -> list[Topic]:
        """List the topics, the largest first. `assigned` [rows] has what `assign` gave each row of the file."""
        members = np.where(self.sample.rows >= 0, assigned[self.sample.rows], -1)
        return Topics(self.sample.texts, self.points, members).describe(assigned, self.sample.rows, self.reasons)


class KnownAnswers:
    """A callable that answers texts with their points, and asks the predictor only about texts that are new to it."""

    def __init__(self, predictor: Predictor, texts: Sequence[Fields], table: Predictions) -> None:
        self._predictor = predictor
        self._place_of = {text: place for place, text in enumerate(texts)}
        # A job may have asked for further columns, which the other texts' answers would lack.
        self._table = Predictions(
            table.probabilities, table.threshold, table.scope, points=table.points, errors=table.errors
        )

    def __call__(self, texts: Sequence[Fields]) -> Predictions:
        old = [row for row, text in enumerate(texts) if text in self._place_of]
        parts = [(old, self._table.take([self._place_of[texts[row]] for row in old]))] if old else []
        if new := [row for row, text in enumerate(texts) if text not in self._place_of]:
            with no_bars():
                parts.append((new, self._predictor.predict([texts[row] for row in new], points=True)))
        return parts[0][1].scattered(parts, len(texts))


def make_sample(predictor: Predictor, rows: Iterable[SampledRow]) -> TopicSample:
    """Gather the rows that have content, behind any unlabelled texts of the fit, which count as an earlier period."""
    shown = (row._replace(text=predictor.task.shown(row.text)) for row in rows)
    own = [row for row in shown if any(map(str.strip, row.text)) and not predictor.is_non_answer(row.text)]
    patterns = {pattern_of(row.text) for row in own}
    fitted_on = predictor.unlabelled_texts[: len(own)]
    earlier = [SampledRow(-1, text, FITTED_ON) for text in fitted_on if pattern_of(text) not in patterns]
    # If the fit had this very file, what is left of its texts is no other period.
    was_another_file = 2 * len(earlier) > len(fitted_on)
    return TopicSample.of(own + earlier if was_another_file else own)


def find_new_topics(predictor: Predictor, sample: TopicSample, table: Predictions) -> NewTopics | None:
    """Find the branches of like texts that no class fits. `table` has the sample's answers, with their points."""
    read = np.flatnonzero(~np.isnan(table.confidence)).tolist()
    if table.points is None or table.scope is None or len(read) < MIN_TEXTS:
        return None
    sample, table = sample.take(read), table.take(read)
    distinct, kept, stand_ins = sample.without_near_copies()
    if len(kept) < MIN_TEXTS:
        return None
    points, readings, locate = read_sample(predictor, distinct.texts, table.take(kept))
    branches = Branches.grow(points, distinct.copies.sum(1), FEWEST_TEXTS, LARGEST_SHARE)
    evidence = Evidence.weigh(branches, distinct, readings)
    regions, cores = _choose_branches(branches, evidence, points)
    if not cores:
        return None
    first_periods = np.array([evidence.first_period(core) or FIRST_PERIOD for core in cores])
    reasons = list(map(evidence.reasons, cores))
    return NewTopics(sample, points[stand_ins], regions[stand_ins], first_periods, reasons, locate)


def search_texts(
    predictor: Predictor,
    texts: Sequence[Fields],
    size: int,
    answer: KnownAnswers | None = None,
) -> list[Topic]:
    """Find the new topics of one period, in a sample of `size` rows.

    A topic has only its sampled rows, and its share under the group None.

    `answer` stands in for the predictor, where some answers are known already.
    """
    periods = np.full(len(texts), FIRST_PERIOD)
    chosen = choose_rows(np.array(list(map(text_number, texts))), periods, size).tolist()
    sample = make_sample(predictor, (SampledRow(row, texts[row]) for row in chosen))
    if len(sample.texts) < MIN_TEXTS:
        return []
    table = answer(sample.texts) if answer else predictor.predict(sample.texts, points=True)
    found = find_new_topics(predictor, sample, table)
    if not found:
        return []
    assigned = np.full(len(texts), -1)
    assigned[chosen] = [found.region_of.get(pattern_of(predictor.task.shown(texts[row])), -1) for row in chosen]
    return [replace(topic, shares={None: topic.size / len(chosen)}) for topic in found.describe(assigned)]


def read_sample(
    predictor: Predictor, texts: Sequence[Fields], table: Predictions
) -> tuple[np.ndarray, Readings, Locate]:
    """Give the texts' points [texts, components], what the model makes of them, and the points of other texts."""
    assert table.points is not None and table.scope is not None
    embeddings = predictor.embed(texts)
    parts = [table.points.reshape(len(texts), -1), embeddings]
    centres = [None if part is None else part.mean(0) for part in parts]

    def join(own: np.ndarray | None, embedded: np.ndarray | None) -> np.ndarray:
        assert own is not None
        joined = unit_length(own.reshape(len(own), -1) - centres[0])
        if embedded is None:
            return joined
        return np.hstack([joined, ENCODER_WEIGHT * unit_length(embedded - centres[1])])

    joined = join(*parts)
    project = reduce(joined)
    nearest = None
    support = predictor.support
    examples = [support.texts[at] for at in support.content_order()[:MOST_EXAMPLES]]
    if embeddings is not None:
        known = predictor.embed(examples)
        if known is not None:
            nearest = (embeddings @ known.T).max(1)
    content = table.points.reshape(len(texts), -1, table.points.shape[-1])[:, -1]
    readings = Readings(table.probabilities, table.scope, content, nearest)
    return project(joined), readings, lambda others, answers: project(join(answers.points, predictor.embed(others)))


def _choose_branches(branches: Branches, evidence: Evidence, points: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Take disjoint branches, the strongest first. Give each text's topic or -1, and each topic's first branch."""
    regions = np.full(len(points), -1)
    centres = unit_length(branches.sum(points))
    total = evidence.total
    cores: list[int] = []
    for branch in np.lexsort([-evidence.strength, total <= 0]).tolist():
        is_own = branches.inside[branch] > 0
        if total[branch] <= LEAST_FOR_PART or (regions[is_own] >= 0).any():
            continue
        cosines = centres[cores] @ centres[branch]
        if cosines.max(initial=-1) >= SAME_TOPIC:
            regions[is_own] = cosines.argmax()
        elif total[branch] > 0:
            regions[is_own] = len(cores)
            cores.append(branch)
    return regions, cores


class RunningSample:
    """A random sample of the rows of a long job, with their answers, in which to look for new topics at its end."""

    def __init__(self) -> None:
        self._chance = np.random.default_rng(0)
        self._texts: list[Fields] = []
        self._priorities = np.zeros(0)
        self._answers: dict[Fields, Predictions] = {}

    def add_rows(self, texts: Sequence[Fields]) -> None:
        """Offer some rows, with all their copies."""
        priorities = np.append(self._priorities, self._chance.random(len(texts)))
        kept = np.argsort(priorities)[:SAMPLE_ROWS]
        offered = [*self._texts, *texts]
        self._texts, self._priorities = [offered[row] for row in kept.tolist()], priorities[kept]
        self._answers = {text: self._answers[text] for text in self._texts if text in self._answers}

    def add_answers(self, texts: Sequence[Fields], table: Predictions) -> None:
        """Keep the answers of those texts that are in the sample."""
        wanted = set(self._texts)
        self._answers |= {text: table.take([row]) for row, text in enumerate(texts) if text in wanted}

    def describe_unfamiliar(self, predictor: Predictor) -> str | None:
        """Return a sentence on the new topics in the sample, or None if there are none."""
        known = {predictor.task.shown(text): row for text, row in self._answers.items() if row.points is not None}
        if not known:
            return None
        parts = [([place], row) for place, row in enumerate(known.values())]
        answer = KnownAnswers(predictor, list(known), parts[0][1].scattered(parts, len(parts)))
        topics = search_texts(predictor, self._texts, SAMPLE_ROWS, answer)
        if not topics:
            return None
        share = sum(topic.shares[None] for topic in topics)
        words = "; ".join(", ".join(topic.words[:REMARK_WORDS]) for topic in topics)
        return f"About {share:.0%} of the rows are on a topic that no class fits ({words})."
