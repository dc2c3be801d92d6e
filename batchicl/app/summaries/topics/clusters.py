"""Groups of like texts: how one is described, and how a file with no labels is divided into them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchicl.task.markup import without_markup
from batchicl.task.template import Fields
from batchicl.task.unlabelled import shuffle_rows
from batchicl.utils import ngrams
from batchicl.utils.chunks import chunks

# Topics are looked for in a sample, and other rows join them afterwards.
SAMPLE_ROWS = 1_000
# These numbers of topics are tried, as far as the topics would have so many texts on average. They are rough choices.
TOPIC_COUNTS = (3, 4, 5, 6, 8, 10, 12, 15, 20)
MIN_TOPIC_TEXTS = 8
MIN_TEXTS = TOPIC_COUNTS[0] * MIN_TOPIC_TEXTS
# Texts are clustered in this many principal components.
COMPONENTS = 32
# The classifier by which the rows outside the sample join a topic has this ridge penalty.
JOINING_PENALTY = 0.1
# A topic is described by this many texts, and this many words.
TYPICAL_TEXTS = 5
WORDS = 6
# This many of a topic's rows are offered for labelling, which is enough for a new class to start from.
ROWS_TO_LABEL = 6


@dataclass(frozen=True)
class Topic:
    """A group of like texts."""

    rows: list[int] = field(repr=False)
    """The indices of the topic's texts."""
    typical: list[str]
    """The texts that are nearest to its centre."""
    words: list[str]
    """The words that set it apart from the other texts."""
    by_group: dict[Any, int]
    """How many of its rows each group of `by` has."""
    shares: dict[Any, float] = field(default_factory=dict)
    """Its share of each group, as a fraction."""
    reasons: list[str] = field(default_factory=list)
    """Short sentences on why it is thought new."""
    to_label: list[int] = field(default_factory=list, repr=False)
    """A few of its rows, from its centre to its middle, with which to teach it as a class."""

    @property
    def size(self) -> int:
        """The number of the topic's rows."""
        return len(self.rows)


@dataclass(frozen=True)
class Topics:
    """The topics of a sample of texts."""

    texts: Sequence[Fields]
    points: np.ndarray  # [texts, components]
    members: np.ndarray
    """Each text's topic [texts], from 0, or -1 for none."""

    def rank_typical(self, topic: int) -> list[int]:
        """Return the indices of a topic's texts, from its centre outwards."""
        rows = np.flatnonzero(self.members == topic)
        return rows[np.argsort(-self.points[rows] @ self.points[rows].mean(0), kind="stable")].tolist()

    def find_words(self, topic: int) -> list[str]:
        """Return the words that set a topic apart.

        They are ranked by how much more often its texts have them than the others, where that is at least twice as
        often.
        """
        inside, outside = Counter[str](), Counter[str]()
        for text, member in zip(self.texts, self.members, strict=True):
            (inside if member == topic else outside).update({*ngrams.TOKEN.findall(" ".join(text).casefold())})
        size = (self.members == topic).sum()
        shares = {word: (n / size, (outside[word] + 1) / max(len(self.texts) - size, 1)) for word, n in inside.items()}
        merits = {word: own * np.log(own / other / 2) for word, (own, other) in shares.items() if word.isalnum()}
        return sorted(merits, key=lambda word: (-merits[word], word))[:WORDS]

    def describe(
        self, assigned: np.ndarray, rows: Sequence[int] | np.ndarray, reasons: Sequence[list[str]] = ()
    ) -> list[Topic]:
        """List the topics, the largest first.

        `assigned` has the topic of each of the file's rows or -1, and `rows` [texts] has a row of each of these texts.
        """
        found = []
        for topic in np.unique(self.members[self.members >= 0]).tolist():
            ranked = self.rank_typical(topic)
            # The centre alone would teach too narrow a class, and the outer half may be of others.
            reach = max(len(ranked) / 2, min(len(ranked), ROWS_TO_LABEL))
            spread = np.linspace(0, reach, ROWS_TO_LABEL, endpoint=False)
            found.append(
                Topic(
                    rows=np.flatnonzero(assigned == topic).tolist(),
                    typical=[" / ".join(self.texts[at]) for at in ranked[:TYPICAL_TEXTS]],
                    words=self.find_words(topic),
                    by_group={},
                    reasons=reasons[topic] if reasons else [],
                    to_label=list(dict.fromkeys(int(rows[ranked[int(step)]]) for step in spread)),
                )
            )
        return sorted(found, key=lambda topic: -topic.size)


def reduce(points: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that projects points on these points' leading principal components, and to unit length."""
    from sklearn.decomposition import PCA  # scikit-learn takes a second to import
    from sklearn.preprocessing import normalize

    with np.errstate(invalid="ignore"):  # texts may all be alike
        pca = PCA(min(COMPONENTS, *points.shape), random_state=0).fit(points)
    return lambda others: normalize(pca.transform(others))


def cluster(texts: Sequence[Fields], points: np.ndarray) -> Topics:
    """Divide all the texts into topics by k-means, with the number of topics that has the best silhouette."""
    from sklearn.cluster import KMeans
    from sklearn.metrics import silhouette_score

    if len(texts) < MIN_TEXTS:
        raise ValueError(f"Finding topics takes {MIN_TEXTS} different texts, not {len(texts)}.")
    points = reduce(points)(points)
    distinct = len(np.unique(points.round(4), axis=0))
    counts = [count for count in TOPIC_COUNTS if count * MIN_TOPIC_TEXTS <= len(texts) and count <= distinct]
    choices = [KMeans(count, n_init=10, random_state=0).fit_predict(points) for count in counts]
    one_topic = np.zeros(len(texts), int)  # for texts that the model cannot tell apart
    return Topics(texts, points, max(choices, key=lambda members: silhouette_score(points, members), default=one_topic))


def discover(texts: Sequence[Fields], embed: Callable[[Sequence[Fields]], np.ndarray]) -> list[Topic]:
    """Divide a file's texts into topics, by clustering a sample.

    Rows outside the sample join a topic by their characters, which needs no LM.
    """
    from sklearn.linear_model import RidgeClassifier

    texts = list(map(without_markup, texts))
    rows = shuffle_rows(texts)[:SAMPLE_ROWS]
    sample = [texts[row] for row in rows]
    found = cluster(sample, embed(sample))
    topic_of = dict(zip(sample, found.members.tolist(), strict=True))
    if others := [text for text in dict.fromkeys(texts) if any(text) and text not in topic_of]:
        index = ngrams.TfidfIndex(sample, ngrams.characters)
        classifier = RidgeClassifier(JOINING_PENALTY).fit(index.cosines(), found.members)
        for part in (others[chunk] for chunk in chunks(len(others))):
            topic_of |= zip(part, classifier.predict(index.cosines(part)).tolist(), strict=True)
    return found.describe(np.array([topic_of.get(text, -1) for text in texts]), rows)
