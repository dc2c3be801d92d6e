"""The aggregator interface, and the registry that finds one by name."""

import os
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import lru_cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar

import torch
from torch import Tensor, nn

from batchicl.prediction.passages import PassageSelector
from batchicl.protocol import LM, Assessment, Context, Examples, Query
from batchicl.saved.folder import SavedFolder
from batchicl.task.inputs import WrongTypeError
from batchicl.task.kinds import TaskKind
from batchicl.task.spec import Kind
from batchicl.utils.location import CONFIG, WEIGHTS, Location, ModelRecord
from batchicl.utils.tensors import fingerprint

Reweighted = Callable[[Sequence[Query]], Tensor]
"""From queries to logits [queries, weightings, candidates]."""
CrossValidator = Callable[[Sequence[int], Sequence[int]], tuple[Tensor, float]]
"""A function from the examples to learn from, and those to hold out, to the logits [held out, classes] of the latter.
With them comes the probability from which a label is given, for multi-label tasks."""


@dataclass(frozen=True)
class NoOptions:
    """The configuration of an aggregator that has none."""


class Capabilities:
    """What an aggregator serves, and how it is given its texts. A subclass overrides what differs from these."""

    kinds: tuple[Kind, ...] = ("classification", "generation")
    """The kinds of task that it serves."""
    contexts: tuple[Context, ...] = ("one_shot",)
    """Those in which it may run the LM."""
    extras: tuple[str, ...] = ()
    """Which of `descriptions` and `off_topic` it takes; for the second, it overrides `assess`. If it lists `prior`, it
    applies `examples.prior` itself. Otherwise any prior is added to its logits."""
    calibrated: bool = False
    """Whether its probabilities are good enough to tell the classes' shares of unlabelled texts."""
    uses_encoder: bool = False
    """Whether it gets the default sentence encoder, for a task of many classes or several fields."""
    prefers_plain_prompts: bool = False
    """Whether it does without a chat template, unless the caller asks for one."""
    portable: bool = False
    """Whether its weights serve any LM. If not, saved weights are refused on another base model."""
    reads_whole_texts: bool = False
    """If so, it is given texts past the window, and runs them by `LM.pieces`. If not, they get no answer."""
    uses_passages: bool = False
    """If so, it is given only the passages of a text that bear on the task."""
    uses_exact_matches: bool = False
    """If so, a text that equals an example gets its label."""
    copies_fields: bool = True
    """If so, a field of JSON answers that the examples take from their texts is taken from a query's, too."""
    prior: Literal["examples"] | None = None
    """For a `fit` that names none."""


class Aggregator(Capabilities, nn.Module, ABC):
    """Combines what the LM makes of the examples into scores that do not depend on their order.

    A new one needs only `fit` and `forward`. The module holds only options and learned weights. All that comes from
    the examples belongs in the state that `fit` returns, so that shared weights never carry anyone's data. The caller
    sets the gradient mode.
    """

    name: ClassVar[str]
    """Set by `register`."""
    config_class: ClassVar[type[Any]] = NoOptions
    """A dataclass whose fields are the constructor's keywords."""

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
    def default(cls) -> Self:
        """What the registered name stands for. An aggregator that ships with weights has them here."""
        return build_aggregator(cls, {}).eval()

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
        elif saved := SavedFolder.find(Location(os.fspath(name), revision, token=token).resolve()):
            aggregator = restore_aggregator(saved)
        else:
            raise ValueError(f"{name} is not a saved batchicl model: it has no {CONFIG}.")
        if not isinstance(aggregator, cls):
            raise ValueError(
                f"{name} holds {type(aggregator).__name__ if aggregator else 'no aggregator'}, not {cls.__name__}."
            )
        return aggregator.with_options(**options) if options else aggregator

    def with_options(self, **options: Any) -> Self:
        """A copy with other options. Any weights that they add are untrained."""
        other = build_aggregator(type(self), asdict(self.config) | options)
        other.load_state_dict(self.state_dict(), strict=False)
        other.saved_for = self.saved_for
        other.was_saved = self.was_saved
        return other.train(self.training)

    @property
    def is_trained(self) -> bool:
        """If not, `AutoBatchICL.fit` refuses it."""
        return True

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

    def check_has_scope(self, what: str) -> None:
        """Raise an error that names `what`, unless this aggregator can tell whether any class fits a text."""
        if "off_topic" not in self.extras:
            raise ValueError(f"{type(self).__name__} does not support {what}. The reader does.")

    def cross_validator(
        self, lm: LM, state: Any, examples: Examples, near_copies: Sequence[Sequence[int]]
    ) -> CrossValidator | None:
        """Return a quick way to score held-out examples, or None if each fold needs a whole new `fit`.

        `near_copies` has the examples in groups that are held out together. Only the first of a group is scored.
        """
        return None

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


def build_aggregator(cls: type[Built], options: dict[str, Any]) -> Built:
    with torch.random.fork_rng(devices=[]):  # initial weights must not use up the caller's random numbers
        return cls(**options)


def restore_aggregator(saved: SavedFolder) -> Aggregator | None:
    """The name is only looked up in the registry, so a file can never cause an import."""
    if (record := saved.config.aggregator) is None:
        return None
    if (cls := known().get(record.name)) is None:
        raise ValueError(
            f"{saved.location} uses the unknown aggregator {record.name!r}; the known ones are {list(known())}. "
            "Install the package that has it, or name its code with --aggregator module:Class."
        )
    with saved.error_context(CONFIG):
        aggregator = build_aggregator(cls, record.options)
        replace(aggregator.config, **record.choices)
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
    """Stored results are keyed by it."""
    return fingerprint(aggregator, type(aggregator).__qualname__, repr(asdict(aggregator.config)))


def names() -> list[str]:
    """All that `aggregator=` takes. An aggregator with a choice of context also goes by `name:context`."""
    choosing = {name: cls.contexts for name, cls in known().items() if hasattr(cls.config_class, "context")}
    return ["auto", *known(), *(f"{name}:{context}" for name, contexts in choosing.items() for context in contexts)]


def import_choice(choice: str) -> str:
    """For "module:Class", imports that and gives its registered name. No saved file's word gets here."""
    module, _, attribute = str(choice).partition(":")
    if not attribute or module in known():
        return choice
    if os.getcwd() not in sys.path and Path(module.partition(".")[0] + ".py").exists():  # as for python -m
        sys.path.append(os.getcwd())
    try:
        cls = getattr(import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"Cannot import the aggregator {choice!r}: {error}") from error
    if not (isinstance(cls, type) and issubclass(cls, Aggregator)):
        raise ValueError(f"{choice} is no subclass of Aggregator.")
    return cls.name if "name" in vars(cls) else register(attribute)(cls).name


def build_named(choice: str) -> Aggregator:
    name, _, context = import_choice(choice).partition(":")
    aggregator: Aggregator = known()[name].default()
    return aggregator.with_options(context=context) if context else aggregator


def check_choice(choice: str | Aggregator) -> None:
    if not isinstance(choice, Aggregator) and import_choice(choice) not in names():
        raise ValueError(f"Unknown aggregator {choice!r}. Pass an Aggregator, 'module:Class' or one of {names()}.")


def resolve(choice: str | Aggregator, kind: TaskKind, extras: Sequence[str] = ()) -> Aggregator:
    """The aggregator that was chosen, if it can serve this kind of task with these `Task.extras`."""
    check_choice(choice)
    aggregator = build_named(kind.aggregator if choice == "auto" else choice) if isinstance(choice, str) else choice
    if kind.name not in aggregator.kinds:
        raise ValueError(f"{type(aggregator).__name__} supports {' and '.join(aggregator.kinds)}, not {kind}.")
    if refused := [name for name in extras if name not in ("prior", *aggregator.extras)]:
        raise ValueError(f"{type(aggregator).__name__} does not support {refused[0]}. The reader does.")
    return aggregator


GROUP = "batchicl.aggregators"
REGISTRY: dict[str, type[Any]] = {}

AggregatorClass = TypeVar("AggregatorClass", bound=type[Any])


def register(name: str) -> Callable[[AggregatorClass], AggregatorClass]:
    """Give an aggregator a name, so that `aggregator=name` works and models that use it can be saved.

    Args:
        name: One that no other class has.

    Returns:
        A class decorator.

    Example:
        >>> @register("vote")
        ... class Vote(MeanAggregator): ...
    """

    def add(cls: AggregatorClass) -> AggregatorClass:
        # A class may replace its own earlier definition, as when a notebook cell runs again.
        taken = REGISTRY.get(name, cls)
        if name == "auto" or (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
            raise ValueError(f"The aggregator name {name!r} is taken.")
        cls.name = name
        REGISTRY[name] = cls
        return cls

    return add


def known() -> dict[str, type[Any]]:
    """Installed packages' are all imported, whichever is asked for, so no name in a file decides what is."""
    _load_installed(tuple(sys.path))
    return REGISTRY


@lru_cache(maxsize=1)
def _load_installed(search_path: tuple[str, ...]) -> None:
    for entry in entry_points(group=GROUP):
        try:
            found = entry.load()
            if isinstance(found, type) and hasattr(found, "config_class"):
                register(entry.name)(found)
            elif entry.name not in REGISTRY:
                raise ValueError("it is no Aggregator class")
        except Exception as error:  # one broken package must not stop those who do not use it
            warnings.warn(f"Skipping the aggregator {entry.name!r} ({entry.value}): {error!r}", stacklevel=2)
