"""The aggregator interface."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, ClassVar, Literal, Self, TypeVar

import torch
from torch import Tensor, nn

from batchicl.aggregators.registry import known
from batchicl.format.folder import WEIGHTS, SavedFolder
from batchicl.format.location import CONFIG, Location
from batchicl.format.schema import ModelRecord
from batchicl.prediction.passages import PassageSelector
from batchicl.protocol import LM, Assessment, Context, Examples, Query
from batchicl.task.inputs import WrongTypeError
from batchicl.task.kinds.base import TaskKind
from batchicl.task.options import Kind
from batchicl.utils.tensors import fingerprint

Reweighted = Callable[[Sequence[Query]], Tensor]
"""From queries to logits [queries, weightings, candidates]."""


@dataclass(frozen=True)
class NoOptions:
    """The configuration of an aggregator that has none."""


class Aggregator(nn.Module, ABC):
    """Combines what the LM makes of the examples into scores that do not depend on their order.

    The module holds only options and learned weights. All that comes from the examples belongs in the state that
    `fit` returns, so that shared weights never carry anyone's data. The caller sets the gradient mode.
    """

    name: ClassVar[str]
    """Set by `register`."""
    config_class: ClassVar[type[Any]] = NoOptions
    """A dataclass whose fields are the constructor's keywords."""
    kinds: ClassVar[tuple[Kind, ...]] = ("classification", "generation")
    contexts: ClassVar[tuple[Context, ...]] = ("one_shot",)
    extras: ClassVar[tuple[str, ...]] = ()
    """Which of `descriptions` and `off_topic` it takes; for the second, it overrides `assess`. If it lists `prior`, it
    applies `examples.prior` itself. Otherwise any prior is added to its logits."""
    calibrated: ClassVar[bool] = False
    """Whether its probabilities are good enough that, by default, the prior is estimated from unlabelled texts."""
    uses_encoder: ClassVar[bool] = False
    """Whether it gets the default sentence encoder, for a task of many classes or several fields."""
    prefers_plain_prompts: ClassVar[bool] = False
    """Whether it does without a chat template, unless the caller asks for one."""
    portable: ClassVar[bool] = False
    """Whether its weights serve any LM. If not, saved weights are refused on another base model."""
    earlier_options: ClassVar[dict[str, Any]] = {}
    """For saves from before an option existed, the value that they need."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        known = [field.name for field in fields(self.config_class)]
        if unknown := [name for name in options if name not in known]:
            raise WrongTypeError(f"{type(self).__name__} has no option {unknown[0]!r}. Its options are {known}.")
        self.config = self.config_class(**options)
        self.saved_for: ModelRecord | None = None  # the base model, if the weights are bound to one
        self.was_saved = False  # a save must open, even with weights that were never trained

    @classmethod
    def untrained(cls, **options: Any) -> Self:
        """For training from scratch."""
        return cls(**options)

    @classmethod
    def default(cls) -> "Aggregator":
        """What the registered name stands for. An aggregator that ships with weights loads them here."""
        return cls()

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str] | None = None,
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        **options: Any,
    ) -> Self:
        """The aggregator of a saved folder or Hub repo, or else the one that ships, with any changed options."""
        if name is None:
            aggregator: Aggregator | None = cls.default()
        elif saved := SavedFolder.find(Location(os.fspath(name), revision, token=token).reached()):
            aggregator = restore(saved)
        else:
            raise ValueError(f"{name} is not a saved batchicl model: it has no {CONFIG}.")
        if not isinstance(aggregator, cls):
            raise ValueError(
                f"{name} holds {type(aggregator).__name__ if aggregator else 'no aggregator'}, not {cls.__name__}."
            )
        return aggregator.with_options(**options) if options else aggregator

    def with_options(self, **options: Any) -> Self:
        """A copy with other options. Any weights that they add are untrained."""
        other = _build(type(self), asdict(self.config) | options)
        other.load_state_dict(self.state_dict(), strict=False)
        other.saved_for, other.was_saved = self.saved_for, self.was_saved
        return other.train(self.training)

    @property
    def is_trained(self) -> bool:
        """If not, `AutoBatchICL.fit` refuses it."""
        return True

    @property
    def reads_whole_texts(self) -> bool:
        """If so, it is given texts past the window, and runs them by `LM.pieces`. If not, they get no answer."""
        return False

    @property
    def uses_passages(self) -> bool:
        """If so, it is given only the passages of a text that bear on the task."""
        return False

    @property
    def uses_exact_matches(self) -> bool:
        """If so, a text that equals an example gets its label."""
        return False

    @property
    def copies_fields(self) -> bool:
        """If so, a field of JSON answers that the examples take from their texts is taken from a query's, too."""
        return True

    @property
    def prior(self) -> Literal["examples"] | None:
        """For a `fit` that names none."""
        return None

    def options_for_training(self, depth: int, hidden_size: int) -> dict[str, Any]:
        """Options that training sets, once it knows the LM."""
        return {}

    def choices(self, state: Any) -> dict[str, Any]:
        """Options that `fit` settled by itself. A saved model keeps them."""
        return {}

    @abstractmethod
    def fit(self, lm: LM, examples: Examples) -> Any:
        """Do all the work that does not depend on the queries, and return it as the state."""

    @abstractmethod
    def forward(self, lm: LM, state: Any, queries: Sequence[Query]) -> Tensor:
        """Logits [queries, candidates], where the candidates are the classes or the next tokens."""

    def assess(self, lm: LM, state: Any, queries: Sequence[Query]) -> Assessment:
        """`forward`, with what else the same pass shows. By default, every text is in scope, and none is similar."""
        logits = self(lm, state, queries)
        return Assessment(logits, torch.ones_like(logits[:, 0]), logits[:, :0])

    def passage_selector(self, state: Any) -> PassageSelector | None:
        """One that knows more than the default, which goes by the words alone."""
        return None

    def summarise_unlabelled(self, state: Any) -> dict[str, Tensor]:
        """What a save keeps in place of the unlabelled texts. It must not reveal them."""
        return {}

    def threshold(self, state: Any) -> float:
        """For multi-label tasks, the probability from which a label is given."""
        return 0.5

    def reweighted(self, lm: LM, state: Any, examples: Examples, weights: Tensor) -> Reweighted:
        """`forward` for each row of `weights` [rows, examples]. Override it to reuse latents rather than fit anew."""
        states = [self.fit(lm, replace(examples, weights=row)) for row in weights]
        return lambda queries: torch.stack([self(lm, each, queries) for each in states], 1)

    def passes_per_query(self, state: Any, examples: int) -> int:
        """About how many prompts one query takes, which bounds the queries in one call of `forward`."""
        return examples if "one_shot" in self.contexts else 1

    def extra_repr(self) -> str:
        shown = [field.name for field in fields(self.config) if field.repr]
        return ", ".join(f"{name}={getattr(self.config, name)!r}" for name in shown)


Built = TypeVar("Built", bound=Aggregator)


def restore(saved: SavedFolder) -> Aggregator | None:
    """The name is only looked up in the registry, so a file can never cause an import."""

    if (record := saved.config.aggregator) is None:
        return None
    if (cls := known().get(record.name)) is None:
        raise ValueError(
            f"{saved.location} uses the unknown aggregator {record.name!r}; the known ones are {list(known())}. "
            "Install the package that has it, or import the code that registers it."
        )
    with saved.blaming(CONFIG):
        aggregator = _build(cls, cls.earlier_options | record.options)
        aggregator.with_options(**record.choices)
    weights = saved.tensors(WEIGHTS) if saved.has(WEIGHTS) else {}
    try:
        aggregator.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(f"The weights in {saved.location} do not fit its {record.name} aggregator: {error}") from error
    if weights and not aggregator.portable:
        aggregator.saved_for = saved.config.base_model
    aggregator.was_saved = True
    return aggregator.eval()


def _build(cls: type[Built], options: dict[str, Any]) -> Built:
    with torch.random.fork_rng(devices=[]):  # initial weights must not use up the caller's random numbers
        return cls(**options)


def identity_of(aggregator: Aggregator) -> str:
    """Stored results are keyed by it."""
    return fingerprint(aggregator, type(aggregator).__qualname__, repr(asdict(aggregator.config)))


def names() -> list[str]:
    """All that `aggregator=` takes. An aggregator with a choice of context also goes by `name:context`."""
    choosing = {name: cls.contexts for name, cls in known().items() if hasattr(cls.config_class, "context")}
    return ["auto", *known(), *(f"{name}:{context}" for name, contexts in choosing.items() for context in contexts)]


def named(choice: str) -> Aggregator:
    name, _, context = choice.partition(":")
    aggregator: Aggregator = known()[name].default()
    return aggregator.with_options(context=context) if context else aggregator


def check_choice(choice: str | Aggregator) -> None:
    if not isinstance(choice, Aggregator) and choice not in names():
        raise ValueError(f"Unknown aggregator {choice!r}. Pass an Aggregator instance or one of {names()}.")


def resolve(choice: str | Aggregator, kind: TaskKind, extras: Sequence[str] = ()) -> Aggregator:
    """The aggregator that was chosen, if it can serve this kind of task with these `Task.extras`."""
    check_choice(choice)
    aggregator = named(kind.aggregator if choice == "auto" else choice) if isinstance(choice, str) else choice
    if kind.name not in aggregator.kinds:
        raise ValueError(f"{type(aggregator).__name__} supports {' and '.join(aggregator.kinds)}, not {kind}.")
    if refused := [name for name in extras if name not in ("prior", *aggregator.extras)]:
        raise ValueError(f"{type(aggregator).__name__} does not support {refused[0]}. The reader does.")
    return aggregator


def check_has_scope(aggregator: Aggregator, what: str) -> None:
    if "off_topic" not in aggregator.extras:
        raise ValueError(f"{type(aggregator).__name__} does not support {what}. The reader does.")
