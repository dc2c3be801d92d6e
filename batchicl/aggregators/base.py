"""The `Aggregator` interface, followed by the functions that construct one and restore one from a save."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor, nn

from batchicl.aggregators.capabilities import Capabilities
from batchicl.aggregators.registry import REGISTRY, known
from batchicl.prediction.passages import PassageSelector
from batchicl.protocol import LM, Assessment, Examples, Query
from batchicl.saved.folder import SavedFolder
from batchicl.saved.schema import AggregatorRecord
from batchicl.task.inputs import WrongTypeError
from batchicl.utils.location import CONFIG, WEIGHTS, Location, ModelRecord
from batchicl.utils.tensors import fingerprint, tensor_bytes

Reweighted = Callable[[Sequence[Query]], Tensor]
"""A reweighted scorer maps queries to logits [queries, weightings, candidates]."""
CrossValidator = Callable[[Sequence[int], Sequence[int]], tuple[Tensor, float]]
"""A cross-validator takes the examples to learn from, and the examples to hold out. It returns the logits
[held out, classes], and the decision threshold of a multi-label task."""


@dataclass(frozen=True)
class NoOptions:
    """An aggregator that has no options takes this empty configuration."""


class Aggregator(Capabilities, nn.Module, ABC):
    """An aggregator combines what the LM makes of the examples into scores that do not depend on their order.

    A new one needs only `fit` and `forward`. The module holds only options and learned weights. All that comes from
    the examples belongs in the state that `fit` returns, so that shared weights never carry anyone's data. The caller
    sets the gradient mode.
    """

    name: ClassVar[str]
    """`register` sets this name, by which saves refer to the class."""
    config_class: ClassVar[type[Any]] = NoOptions
    """The fields of this dataclass are the constructor's keywords. The instance is `self.config`."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        allowed = [field.name for field in fields(self.config_class)]
        unknown = [name for name in options if name not in allowed]
        if unknown:
            raise WrongTypeError(f"{type(self).__name__} has no option {unknown[0]!r}. Its options are {allowed}.")
        self.config = self.config_class(**options)
        self.saved_for: ModelRecord | None = None  # the base model, if the weights are bound to one
        # `was_saved` is true once restored from a save. Untrained weights then only warn, so that every save opens.
        self.was_saved = False

    # Every aggregator implements these two methods.

    @abstractmethod
    def fit(self, lm: LM, examples: Examples) -> Any:
        """Do all the work that does not depend on the queries, and return the result as the state."""

    @abstractmethod
    def forward(self, lm: LM, state: Any, queries: Sequence[Query]) -> Tensor:
        """Return logits [queries, candidates], where the candidates are the classes or the next tokens."""

    # Optional hooks for richer answers.

    def assess(self, lm: LM, state: Any, queries: Sequence[Query]) -> Assessment:
        """Return the logits of `forward`, with each query's scope and its similarity to each example, from one pass.

        By default, every text is in scope, and there is no similarity to the examples.
        """
        logits = self(lm, state, queries)
        return Assessment(logits, scope=torch.ones_like(logits[:, 0]), similarity=logits[:, :0])

    def threshold(self, state: Any) -> float:
        """Return the decision threshold of a multi-label task: a label is given if its probability reaches it."""
        return 0.5

    def passage_selector(self, state: Any) -> PassageSelector | None:
        """Return a selector of a text's passages, or None for the default one, which goes by their words alone."""
        return None

    # Optional hooks for speed and memory.

    def passes_per_query(self, state: Any, examples: int) -> int:
        """Return about how many prompts one query takes. It is used to size the batches that `forward` is given."""
        return examples if "one_shot" in self.contexts else 1

    def cross_validator(
        self, lm: LM, state: Any, examples: Examples, near_copies: Sequence[Sequence[int]]
    ) -> CrossValidator | None:
        """Return a quick way to score held-out examples, or None if each fold needs a whole new `fit`.

        `near_copies` has the examples in groups that are held out together. Only the first of a group is scored.
        """
        return None

    def reweighted(self, lm: LM, state: Any, examples: Examples, weights: Tensor) -> Reweighted:
        """Return a function that scores queries under each row of `weights` [weightings, examples].

        By default, each weighting takes a whole new `fit`. Override this to reuse latents.
        """
        states = [self.fit(lm, replace(examples, weights=row)) for row in weights]
        return lambda queries: torch.stack([self(lm, each, queries) for each in states], 1)

    # Optional hooks for saving.

    def choices(self, state: Any) -> dict[str, Any]:
        """Return the options that `fit` settled by itself, such as a layer. A saved model keeps them."""
        return {}

    def summarise_unlabelled(self, state: Any) -> dict[str, Tensor]:
        """Return the tensors that a save keeps in place of the unlabelled texts. They must not reveal those texts."""
        return {}

    # Optional hooks for an aggregator that has weights.

    @property
    def is_trained(self) -> bool:
        """The weights are trained, or there are none. If not, `AutoBatchICL.fit` refuses the aggregator."""
        return True

    @classmethod
    def default(cls) -> Self:
        """Return the instance that the registered name stands for, with any weights that ship with the class."""
        return build_aggregator(cls, {}).eval()

    @classmethod
    def untrained(cls, **options: Any) -> Self:
        """Return an instance with freshly initialised weights, for training from scratch."""
        return cls(**options)

    def options_for_training(self, depth: int, hidden_size: int) -> dict[str, Any]:
        """Return the options that training should set once it knows the LM's depth and width."""
        return {}

    # Subclasses inherit the remaining methods as they are.

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str] | None = None,
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        **options: Any,
    ) -> Self:
        """Load the aggregator of a saved folder or Hub repo, or else the one that ships, and apply any `options`."""
        aggregator: Aggregator | None
        if name is None:
            aggregator = cls.default()
        else:
            saved = SavedFolder.find(Location(os.fspath(name), revision, token=token).resolve())
            if not saved:
                raise ValueError(f"{name} is not a saved batchicl model: it has no {CONFIG}.")
            aggregator = restore_aggregator(saved)
        if not isinstance(aggregator, cls):
            held = type(aggregator).__name__ if aggregator else "no aggregator"
            raise ValueError(f"{name} holds {held}, not {cls.__name__}.")
        return aggregator.with_options(**options) if options else aggregator

    def with_options(self, **options: Any) -> Self:
        """Return a copy with other options. Any weights that those options add are untrained."""
        other = build_aggregator(type(self), asdict(self.config) | options)
        other.load_state_dict(self.state_dict(), strict=False)
        other.saved_for = self.saved_for
        other.was_saved = self.was_saved
        return other.train(self.training)

    def check_has_scope(self, what: str) -> None:
        """Raise an error that names `what`, unless this aggregator can tell whether any class fits a text."""
        if "off_topic" not in self.extras:
            raise ValueError(f"{type(self).__name__} does not support {what}. The reader does.")

    def extra_repr(self) -> str:
        shown = [field.name for field in fields(self.config) if field.repr]
        return ", ".join(f"{name}={getattr(self.config, name)!r}" for name in shown)


# Building an aggregator from options or from a save.

Built = TypeVar("Built", bound=Aggregator)


def build_aggregator(cls: type[Built], options: dict[str, Any]) -> Built:
    """Construct an aggregator without letting its initial weights use up the caller's random numbers."""
    with torch.random.fork_rng(devices=[]):
        return cls(**options)


def write_aggregator(folder: Path, aggregator: Aggregator, choices: dict[str, Any] | None = None) -> dict[str, Any]:
    """Write an aggregator's weights, if it has any. Only a registered aggregator can be saved."""
    cls = type(aggregator)
    registered = REGISTRY.get(getattr(cls, "name", ""))
    if getattr(registered, "__qualname__", None) != cls.__qualname__:
        raise ValueError(f"To save {cls.__name__}, give it a name with @register('...').")
    if weights := aggregator.state_dict():
        (folder / WEIGHTS).write_bytes(tensor_bytes(weights))
    return {"aggregator": AggregatorRecord(name=cls.name, options=asdict(aggregator.config), choices=choices or {})}


def restore_aggregator(saved: SavedFolder, trust_remote_code: bool = False) -> Aggregator | None:
    """Return the aggregator that a save holds, if any.

    Its name is only looked up in the registry, so a file can never cause an import.
    """
    record = saved.config.aggregator
    if record is None:
        return None
    cls = known().get(record.name)
    if cls is None:
        raise ValueError(
            f"{saved.location} uses the unknown aggregator {record.name!r}; the known ones are {list(known())}. "
            "Install the package that has it, or name its code with --aggregator module:Class."
        )
    with saved.error_context(CONFIG):
        aggregator = build_aggregator(cls, record.options)
        replace(aggregator.config, **record.choices)  # this only checks that the saved choices are valid options
    weights = saved.tensors(WEIGHTS) if saved.has(WEIGHTS) else {}
    try:
        aggregator.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(f"The weights in {saved.location} do not fit its {record.name} aggregator: {error}") from error
    if weights and not aggregator.portable:
        aggregator.saved_for = saved.config.base_model
    aggregator.was_saved = True
    return aggregator.eval()


def identity_of(aggregator: Aggregator) -> str:
    """Return a digest of the aggregator's class, options and weights, by which stored results are keyed."""
    return fingerprint(aggregator, type(aggregator).__qualname__, repr(asdict(aggregator.config)))
