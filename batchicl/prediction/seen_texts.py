"""Recognising a text that a model has learned from, which must never be used to judge that model."""

from collections.abc import Collection

from batchicl.prediction.passages import PassageSelector
from batchicl.prediction.splitting import Splitter
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.utils.feature_cache import FeatureCache
from batchicl.utils.hashing import row_digest


class SeenTexts:
    """This container holds every labelled text that a model has learned from, and those texts' near copies.

    A copy may differ in its case, spacing and final stop, and in a greeting or a footer, which the model skips.
    """

    def __init__(self, task: Task, trained: Collection[str]) -> None:
        """`trained` has the digests of further texts that the model's weights were trained on."""
        self._shared = task.shared_sentences()
        self._trained = trained
        self._skips_boilerplate = task.kind.has_classes
        texts = [*task.with_stand_ins().texts, *task.off_topic]
        self._keys = {self.key(form) for text in texts for form in self._forms(text)}

    def key(self, text: Fields) -> str:
        """Return a digest of the text that ignores its case, spacing and final stop, and the examples' footer."""
        return row_digest(value.rstrip(" .!?\N{HORIZONTAL ELLIPSIS}") for value in self._shared.without(text))

    def __contains__(self, text: Fields) -> bool:
        return any(self.key(form) in self._keys or row_digest(form) in self._trained for form in self._forms(text))

    def _forms(self, text: Fields) -> list[Fields]:
        """Return the text, and if it has several lines, also the message that its words show among them."""
        if not (self._skips_boilerplate and any("\n" in value for value in text)):
            return [text]
        selector = PassageSelector([], Splitter.like([text]))
        parts = selector.select([selector.splitter.split(text)], FeatureCache()).parts
        return [text, *parts] if len(parts) == 1 else [text]
