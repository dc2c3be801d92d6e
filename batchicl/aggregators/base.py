"""The aggregator interface and its registry."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn

from batchicl.protocol import LM, Context, Examples, Kind, Query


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

    def __init__(self, **options: Any) -> None:
        super().__init__()
        known = [field.name for field in fields(self.config_class)]
        if unknown := [name for name in options if name not in known]:
            raise TypeError(f"{type(self).__name__} has no option {unknown[0]!r}. Its options are {known}.")
        self.config = self.config_class(**options)

    @classmethod
    def default(cls) -> "Aggregator":
        """What the registered name stands for. An aggregator that ships with weights loads them here."""
        return cls()

    @abstractmethod
    def fit(self, lm: LM, examples: Examples) -> Any:
        """Do all the work that does not depend on the queries, and return it as the state."""

    @abstractmethod
    def forward(self, lm: LM, state: Any, queries: Sequence[Query]) -> Tensor:
        """Logits [queries, candidates], where the candidates are the classes or the next tokens."""

    def passes_per_query(self, state: Any, examples: int) -> int:
        """About how many prompts one query takes, which bounds the queries in one call of `forward`."""
        return examples if "one_shot" in self.contexts else 1

    def extra_repr(self) -> str:
        return ", ".join(f"{field.name}={getattr(self.config, field.name)!r}" for field in fields(self.config))


REGISTRY: dict[str, type[Aggregator]] = {}
DEFAULTS: dict[Kind, str] = {"classification": "reader", "generation": "mean"}

AggregatorClass = TypeVar("AggregatorClass", bound=type[Aggregator])


def register(name: str) -> Callable[[AggregatorClass], AggregatorClass]:
    """A class decorator that makes `aggregator=name` work."""

    def add(cls: AggregatorClass) -> AggregatorClass:
        # A class may replace its own earlier definition, as when a notebook cell runs again.
        taken = REGISTRY.get(name, cls)
        if name == "auto" or (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
            raise ValueError(f"The aggregator name {name!r} is taken.")
        cls.name = name
        REGISTRY[name] = cls
        return cls

    return add


def check_choice(choice: str | Aggregator) -> None:
    if not isinstance(choice, Aggregator) and choice not in ("auto", *REGISTRY):
        raise ValueError(f"Unknown aggregator {choice!r}. Pass an Aggregator instance or one of {['auto', *REGISTRY]}.")


def resolve(choice: str | Aggregator, kind: Kind) -> Aggregator:
    check_choice(choice)
    aggregator = (
        REGISTRY[DEFAULTS[kind] if choice == "auto" else choice].default() if isinstance(choice, str) else choice
    )
    if kind not in aggregator.kinds:
        raise ValueError(f"{type(aggregator).__name__} supports {' and '.join(aggregator.kinds)}, not {kind}.")
    return aggregator
