"""What a view is given, and what it must do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self

from torch import Tensor

from batchicl.aggregators.reader.features import BANDS, Features

States = list[int] | Literal["encoder"]


class ScaledFeatures(NamedTuple):
    """Some texts."""

    features: Features
    points: Tensor
    """[texts, states, hidden] Their states, standardised on the examples and of about unit length."""
    embeddings: Tensor
    """[texts, width] The sentence encoder's, likewise."""

    def chosen(self, states: States) -> Tensor:
        """[texts, width] Side by side, so that a dot product is the mean of their cosines."""
        if states == "encoder":
            return self.embeddings
        return self.points[:, list(states)].flatten(1) / len(states) ** 0.5


class SupportSet(NamedTuple):
    examples: ScaledFeatures
    truth: Tensor
    """[examples, classes] 1 at each of an example's labels."""
    weights: Tensor  # [examples]
    balanced: Tensor
    """[examples] The weights, scaled to sum to 1 with an equal total for each class."""
    wordings: ScaledFeatures
    """Each class's wording, as if it were a text."""

    @property
    def classes(self) -> int:
        return len(self.wordings.points)

    @property
    def gain(self) -> float:
        """Regressions' scores shrink as classes are added. This keeps them near the size of logits."""
        return 3 * self.classes**0.5

    def debiased(self, opinions: Tensor) -> tuple[Tensor, Tensor]:
        """For opinions [examples, classes] that use no labels: their bias, and each less the mean of the others."""
        bias = self.balanced @ opinions
        return bias, (opinions - bias) / (1 - self.balanced[:, None])


@dataclass(frozen=True)
class View(ABC):
    """A dataclass, whose fields are saved with the reader. They must be JSON data."""

    name: ClassVar[str]
    version: ClassVar[int] = 1
    """Saved weights depend on a view's exact scores. To change those, keep the class and add the next version."""
    rank: ClassVar[int]
    """Its place in a new reader's list."""
    absolute: ClassVar[bool] = True
    """Whether a text's scores mean something by their level, and not only against one another."""
    classes: ClassVar[dict[tuple[Any, Any], type["View"]]] = {}

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls) or "version" in vars(cls):
            View.classes[cls.name, cls.version] = cls

    @classmethod
    @abstractmethod
    def standard(cls) -> list[Self]:
        """Those that a new reader has."""

    def applies(self, features: Features) -> bool:
        """Where it does not, as for want of an encoder or of a second field, its scores are 0."""
        return True

    @abstractmethod
    def fit(self, support: SupportSet) -> tuple[Any, Tensor]:
        """A state, and scores [examples, classes] that each example would get if it were left out."""

    @abstractmethod
    def score(self, state: Any, texts: ScaledFeatures) -> Tensor:
        """[texts, classes] A text's scores must not depend on the other texts."""


def at_cue(*bands: int) -> list[int]:
    """The numbers of those states. Band 8 is the last block."""
    return list(bands)


def averaged(*bands: int) -> list[int]:
    return [BANDS + 1 + band for band in bands]


BROAD = at_cue(5, 6, 6, 7, 7) + averaged(2, 4, 6, 7)
LOWER = at_cue(3, 4, 5, 5) + averaged(1, 2, 3, 4)
