"""Groups of like texts: all those of a file, or the ones that no class fits."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from batchicl.prediction.predictions import Predictions
from batchicl.task.markup import without_markup
from batchicl.task.non_answers import has_no_content
from batchicl.task.template import Fields
from batchicl.task.unlabelled import shuffle_rows
from batchicl.utils import ngrams
from batchicl.utils.chunks import chunks

# Topics are looked for in a sample, and other rows join them afterwards.
SAMPLE_ROWS = 1_000
MIN_ROWS, MIN_TOPIC_ROWS, MIN_TOPIC_SHARE, MAX_TOPIC_SHARE = 60, 8, 0.03, 0.4
# Of a group: how often its scope is above another text's, the share of its neighbours that are its own, its doubt
# against the others', and how alike its texts are. Fitted on tuning tasks, with and without a class left out.
SIGNAL_WEIGHTS, ALARM = (-17.0, 9.0, 2.6, 3.9), 11.5
# Some group always ranks last, even where the model is sure of every text.
MAX_CONFIDENCE = 0.9
COMPONENTS, NEIGHBOURS = 32, 5
TOPIC_COUNTS = (3, 4, 5, 6, 8, 10, 12, 15, 20)
TYPICAL_TEXTS, WORDS = 5, 6


@dataclass(frozen=True)
class Topic:
    """A group of like texts."""

    rows: list[int] = field(repr=False)
    """Indices into the texts."""
    typical: list[str]
    words: list[str]
    """Those that set it apart from the other texts."""
    by_group: dict[Any, int]
    """How many of its rows each group of `by` has."""
    shares: dict[Any, float] = field(default_factory=dict)
    """Its share of each group, as a fraction."""
    reasons: list[str] = field(default_factory=list)
    """Short sentences on why it is thought new."""

    @property
    def size(self) -> int:
        return len(self.rows)


@dataclass(frozen=True)
class Topics:
    """As found in a sample."""

    texts: Sequence[Fields]
    points: np.ndarray  # [texts, components]
    members: np.ndarray
    """[texts] Each one's topic, from 0, or -1 for none."""
    project: Callable[[np.ndarray], np.ndarray]

    def assign(self, table: Predictions) -> np.ndarray:
        """[texts] The topic that most of a text's nearest neighbours in the sample have."""
        assert table.points is not None
        cosines = self.project(np.nan_to_num(table.points)) @ self.points.T
        votes = np.sort(self.members[np.argpartition(-cosines, NEIGHBOURS)[:, :NEIGHBOURS]], 1)
        middle = votes[:, NEIGHBOURS // 2]
        is_agreed = (votes == middle[:, None]).sum(1) > NEIGHBOURS // 2
        return np.where(is_agreed & ~np.isnan(table.points[:, 0]), middle, -1)

    def rank_typical(self, topic: int) -> list[int]:
        """Its texts, from the centre outwards."""
        rows = np.flatnonzero(self.members == topic)
        return rows[np.argsort(-self.points[rows] @ self.points[rows].mean(0), kind="stable")].tolist()

    def find_words(self, topic: int) -> list[str]:
        """By how much more often its texts have them than the others, where that is at least twice as often."""
        inside, outside = Counter[str](), Counter[str]()
        for text, member in zip(self.texts, self.members, strict=True):
            (inside if member == topic else outside).update({*ngrams.TOKEN.findall(" ".join(text).casefold())})
        size = (self.members == topic).sum()
        shares = {word: (n / size, (outside[word] + 1) / max(len(self.texts) - size, 1)) for word, n in inside.items()}
        merits = {word: own * np.log(own / other / 2) for word, (own, other) in shares.items() if word.isalnum()}
        return sorted(merits, key=lambda word: (-merits[word], word))[:WORDS]

    def describe(self, assigned: dict[int, int], group_of: Callable[[int], Any] = lambda row: None) -> list[Topic]:
        """The largest first. `assigned` has the topic of each of the file's rows that is in one."""
        found = []
        for topic in sorted(set(assigned.values())):
            rows = [row for row, own in assigned.items() if own == topic]
            typical = [" / ".join(self.texts[at]) for at in self.rank_typical(topic)[:TYPICAL_TEXTS]]
            groups = Counter(group for row in rows if (group := group_of(row)) is not None)
            found.append(Topic(rows, typical, self.find_words(topic), dict(groups)))
        return sorted(found, key=lambda topic: -topic.size)


def reduce(points: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A projection on the leading principal components, to unit length."""
    from sklearn.decomposition import PCA  # scikit-learn takes a second to import
    from sklearn.preprocessing import normalize

    with np.errstate(invalid="ignore"):  # texts may all be alike
        pca = PCA(min(COMPONENTS, *points.shape), random_state=0).fit(points)
    return lambda others: normalize(pca.transform(others))


def cluster(texts: Sequence[Fields], points: np.ndarray) -> Topics:
    """By k-means, with the number of topics that has the best silhouette. Every text gets one."""
    from sklearn.cluster import KMeans
    from sklearn.metrics import silhouette_score

    if len(texts) < TOPIC_COUNTS[0] * MIN_TOPIC_ROWS:
        raise ValueError(f"Finding topics takes {TOPIC_COUNTS[0] * MIN_TOPIC_ROWS} different texts, not {len(texts)}.")
    points = (project := reduce(points))(points)
    counts = [count for count in TOPIC_COUNTS if count * MIN_TOPIC_ROWS <= len(texts)]
    choices = [KMeans(count, n_init=10, random_state=0).fit_predict(points) for count in counts]
    return Topics(texts, points, max(choices, key=lambda members: silhouette_score(points, members)), project)


def discover(texts: Sequence[Fields], embed: Callable[[Sequence[Fields]], np.ndarray]) -> list[Topic]:
    """Rows outside the sample join a topic by their characters, which needs no LM."""
    from sklearn.linear_model import RidgeClassifier

    texts = list(map(without_markup, texts))
    sample = [texts[row] for row in shuffle_rows(texts)[:SAMPLE_ROWS]]
    found = cluster(sample, embed(sample))
    topic_of = dict(zip(sample, found.members.tolist(), strict=True))
    if others := [text for text in dict.fromkeys(texts) if any(text) and text not in topic_of]:
        index = ngrams.TfidfIndex(sample, ngrams.characters)
        classifier = RidgeClassifier(0.1).fit(index.cosines(), found.members)
        for part in (others[chunk] for chunk in chunks(len(others))):
            topic_of |= zip(part, classifier.predict(index.cosines(part)).tolist(), strict=True)
    return found.describe({row: topic_of[text] for row, text in enumerate(texts) if any(text)})


def find_non_answers(texts: Sequence[Fields], confidence: np.ndarray) -> np.ndarray:
    """[texts] Mark those that have no content, and that the model has therefore given no confidence."""
    return np.array([sure == 0 and has_no_content(text) for text, sure in zip(texts, confidence, strict=True)], bool)


def find_unfamiliar(texts: Sequence[Fields], table: Predictions) -> Topics | None:
    """The branches of Ward's tree that stand apart from the other texts, and that the model knows least."""
    from scipy.cluster.hierarchy import linkage
    from scipy.stats import rankdata

    texts = list(map(without_markup, texts))
    is_read = ~np.isnan(table.confidence) & ~find_non_answers(texts, table.confidence)
    read = np.flatnonzero(is_read).tolist()
    if table.points is None or table.scope is None or len(read) < MIN_ROWS:
        return None
    points = (project := reduce(table.points[read]))(table.points[read])
    ranks = rankdata(table.scope[read]) / len(read)
    doubts = 1.02 - replace(table, scope=None).confidence[read]
    neighbours = np.argsort(-points @ points.T, 1)[:, 1 : 1 + max(len(read) // 50, MIN_TOPIC_ROWS)]

    def judge(rows: list[int]) -> float:
        inside = np.isin(np.arange(len(read)), rows)
        signals = [
            (ranks[inside].mean() - inside.mean() / 2) / (1 - inside.mean()),
            inside[neighbours[rows]].mean(),
            np.log(doubts[inside].mean() / doubts[~inside].mean()),
            np.linalg.norm(points[inside].mean(0)),
        ]
        return float(np.dot(SIGNAL_WEIGHTS, signals))

    branches = [[row] for row in range(len(read))]
    for first, second, *_ in linkage(points, "ward"):
        branches.append(branches[int(first)] + branches[int(second)])
    least = max(MIN_TOPIC_ROWS, MIN_TOPIC_SHARE * len(read))
    judged = [(judge(rows), rows) for rows in branches if least <= len(rows) <= MAX_TOPIC_SHARE * len(read)]
    members, confidence = np.full(len(read), -1), table.confidence[read]
    for evidence, rows in sorted(judged, reverse=True):
        if evidence > ALARM and (members[rows] < 0).all() and np.median(confidence[rows]) < MAX_CONFIDENCE:
            members[rows] = members.max() + 1
    return Topics([texts[row] for row in read], points, members, project) if members.max() >= 0 else None


class RunningSample:
    """Some of the answers of a long job, chosen by their texts' hashes, in which to look for unfamiliar topics."""

    def __init__(self) -> None:
        self._rows: dict[str, tuple[Fields, Predictions]] = {}

    def add(self, keys: Sequence[str], texts: Sequence[Fields], table: Predictions) -> None:
        kept = set(sorted({*self._rows, *keys})[:SAMPLE_ROWS])
        self._rows = {key: row for key, row in self._rows.items() if key in kept}
        self._rows |= {key: (texts[at], table.take([at])) for at, key in enumerate(keys) if key in kept}

    def describe_unfamiliar(self) -> str | None:
        rows = [row for _, row in sorted(self._rows.items()) if row[1].points is not None]
        if not rows:
            return None
        table = rows[0][1].scattered((([at], part) for at, (_, part) in enumerate(rows)), len(rows))
        if not (found := find_unfamiliar([text for text, _ in rows], table)):
            return None
        words = "; ".join(", ".join(found.find_words(topic)[:4]) for topic in range(found.members.max() + 1))
        return f"About {(found.members >= 0).mean():.0%} of the texts are on a topic that no class fits ({words})."
