"""The `Aggregator` interface, followed by the functions that construct, write and restore one."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor, nn

from batchicl.aggregators.capabilities import Capabilities
from batchicl.aggregators.registry import REMOTE_PREFIX, ensure_name
from batchicl.aggregators.sharing.records import base_model_for, find_class, write_code
from batchicl.aggregators.sharing.sources import remember_source
from batchicl.options import DEFAULT_ENCODER, ENCODER_REVISION
from batchicl.prediction.passages import PassageSelector
from batchicl.protocol import LM, Assessment, Examples, Query
from batchicl.saved import writing
from batchicl.saved.folder import CODE, EXAMPLES, STUDENT, SavedFolder
from batchicl.saved.schema import AggregatorRecord
from batchicl.task.inputs import WrongTypeError
from batchicl.utils.location import ADAPTER_WEIGHTS, CONFIG, WEIGHTS, Location, ModelRecord, is_hub_name
from batchicl.utils.tensors import fingerprint, tensor_bytes

Reweighted = Callable[[Sequence[Query]], Tensor]
"""A reweighted scorer maps queries to logits [queries, weightings, candidates]."""
CrossValidator = Callable[[Sequence[int], Sequence[int]], tuple[Tensor, float]]
"""A cross-validator takes the examples to learn from, and the examples to hold out. It returns the logits
[held out, classes], and the decision threshold of a multi-label task."""

# A save that has one of these files is more than an aggregator, so an aggregator alone does not replace it.
_MODEL_FILES = (EXAMPLES, ADAPTER_WEIGHTS, STUDENT)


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
    """`register` sets this name, by which saves refer to the class. Without it, they use the class's name."""
    config_class: ClassVar[type[Any]] = NoOptions
    """The fields of this dataclass are the constructor's keywords. The instance is `self.config`."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        remember_source(cls.__module__)

    def __init__(self, **options: Any) -> None:
        super().__init__()
        allowed = [field.name for field in fields(self.config_class)]
        unknown = [name for name in options if name not in allowed]
        if unknown:
            raise WrongTypeError(f"{type(self).__name__} has no option {unknown[0]!r}. Its options are {allowed}.")
        self.config = self.config_class(**options)
        self.saved_for: ModelRecord | None = None  # the base model, if the weights are bound to one
        self.trained_with: ModelRecord | None = None  # the LM that a save names by default, if the weights serve any
        # These digests of the rows that trained the weights keep those rows out of tests. They are not shared.
        self.trained_rows: frozenset[str] = frozenset()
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
        trust_remote_code: bool = False,
        **options: Any,
    ) -> Self:
        """Load the aggregator of a saved folder or Hub repo, or else the one that ships.

        Args:
            name: A folder or a Hub name, which holds an aggregator or a whole model.
            revision: The repo's branch, tag or commit.
            token: Your Hub token. By default it is that of `hf auth login` or HF_TOKEN.
            trust_remote_code: Whether to run the code that comes with the save, if its class is not known here.
            **options: Options that replace the saved ones.

        Returns:
            The aggregator, with its weights.

        Example:
            >>> Aggregator.from_pretrained("your-name/vote", trust_remote_code=True)  # doctest: +SKIP
        """
        aggregator: Aggregator | None
        if name is None:
            aggregator = cls.default()
        else:
            saved = SavedFolder.find(Location(os.fspath(name), revision, token=token).resolve())
            if not saved:
                raise ValueError(f"{name} is not a saved batchicl model: it has no {CONFIG}.")
            aggregator = restore_aggregator(saved, trust_remote_code, offered=cls)
        if not isinstance(aggregator, cls):
            held = type(aggregator).__name__ if aggregator else "no aggregator"
            raise ValueError(f"{name} holds {held}, not {cls.__name__}.")
        return aggregator.with_options(**options) if options else aggregator

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        *,
        base_model: str | os.PathLike[str] | None = None,
        include_code: bool = True,
    ) -> None:
        """Save the aggregator's options and weights, and the code of a class of your own. No examples are saved.

        Args:
            folder: The folder to write to. An earlier aggregator in it is replaced, and other files stay.
            base_model: The name or folder of the LM to load it with. By default it is the LM that the weights were
                trained with, or else the default LM. Weights that are not `portable` need it if that is unknown.
            include_code: Whether to save your class with the definitions that it uses, but no more of its file.

        Example:
            >>> model.aggregator_.save_pretrained("my_aggregator")
        """
        writing.save(folder, self._writer(base_model, include_code), protected=_MODEL_FILES)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        base_model: str | os.PathLike[str] | None = None,
        include_code: bool = True,
        private: bool | None = None,
        token: str | bool | None = None,
        commit_message: str = "Upload a batchicl aggregator",
    ) -> str:
        """Upload what `save_pretrained` writes, in one commit.

        Args:
            repo_id: The repo's name, such as "your-name/vote".
            base_model: The LM to load it with, as in `save_pretrained`.
            include_code: Whether to upload your class with the definitions that it uses, but no more of its file.
            private: A new repo is private, unless this is False.
            token: Your Hub token. By default it is that of `hf auth login` or HF_TOKEN.
            commit_message: The message for the repo's history.

        Returns:
            The commit's URL.

        Example:
            >>> model.aggregator_.push_to_hub("your-name/vote")  # doctest: +SKIP
        """
        write = self._writer(base_model, include_code)
        return writing.push(repo_id, write, private, token, commit_message, protected=_MODEL_FILES)

    def with_options(self, **options: Any) -> Self:
        """Return a copy with other options. Any weights that those options add are untrained."""
        other = build_aggregator(type(self), asdict(self.config) | options)
        other.load_state_dict(self.state_dict(), strict=False)
        other.saved_for = self.saved_for
        other.trained_with = self.trained_with
        other.trained_rows = self.trained_rows
        other.was_saved = self.was_saved
        return other.train(self.training)

    def note_training(self, base_model: ModelRecord, rows: frozenset[str]) -> None:
        """Remember the LM and the rows that the weights were trained on. Unless portable, they are bound to that LM."""
        self.trained_rows |= rows
        if self.portable:
            self.trained_with = base_model.model_copy(update={"architecture": None, "sketches": None})
        else:
            self.saved_for = base_model

    def check_has_scope(self, what: str) -> None:
        """Raise an error that names `what`, unless this aggregator can tell whether any class fits a text."""
        if "off_topic" not in self.extras:
            raise ValueError(f"{type(self).__name__} does not support {what}. The reader does.")

    def extra_repr(self) -> str:
        shown = [field.name for field in fields(self.config) if field.repr]
        return ", ".join(f"{name}={getattr(self.config, name)!r}" for name in shown)

    def _writer(self, base_model: str | os.PathLike[str] | None, include_code: bool) -> writing.Writer:
        """Return what writes this aggregator as a model of its own. A wrong `base_model` is refused at once."""
        is_portable = self.portable or not self.state_dict()
        known = self.saved_for or (self.trained_with if base_model is None else None)
        base = base_model_for(known, base_model, is_portable)
        fields = {"base_model": base}
        if self.uses_encoder and is_hub_name(base.name):  # as it gets when that LM is loaded by its name
            fields["default_encoder"] = ModelRecord(name=DEFAULT_ENCODER, revision=ENCODER_REVISION)
        return lambda folder: write_aggregator(folder, self, include_code=include_code) | fields


# Building an aggregator from options or from a save.

Built = TypeVar("Built", bound=Aggregator)


def build_aggregator(cls: type[Built], options: dict[str, Any]) -> Built:
    """Construct an aggregator without letting its initial weights use up the caller's random numbers."""
    with torch.random.fork_rng(devices=[]):
        return cls(**options)


def write_aggregator(
    folder: Path, aggregator: Aggregator, choices: dict[str, Any] | None = None, include_code: bool = True
) -> dict[str, Any]:
    """Write an aggregator's weights if it has any, and its code if it is the user's own. Return the config's part."""
    cls = type(aggregator)
    name = ensure_name(cls)
    if weights := aggregator.state_dict():
        (folder / WEIGHTS).write_bytes(tensor_bytes(weights))
    record = AggregatorRecord(
        name=name,
        options=asdict(aggregator.config),
        choices=choices or {},
        kinds=aggregator.kinds,
        code=write_code(folder, cls, include_code),
    )
    return {"aggregator": record}


def restore_aggregator(
    saved: SavedFolder, trust_remote_code: bool = False, offered: type[Aggregator] | None = None
) -> Aggregator | None:
    """Return the aggregator that a save holds, if any. The class `offered` is used if it has the saved name.

    A save causes no import and runs no code, unless `trust_remote_code` is given here or was given to find the save.
    """
    record = saved.config.aggregator
    if record is None:
        return None
    cls = find_class(saved, record, trust_remote_code or saved.location.trust_remote_code, offered)
    if not (isinstance(cls, type) and issubclass(cls, Aggregator)):
        raise ValueError(f"{CODE} in {saved.location} does not define the aggregator {record.name!r}.")
    if cls.__module__.startswith(REMOTE_PREFIX):
        cls.name = record.name
    with saved.error_context(CONFIG):
        aggregator = build_aggregator(cls, record.options)
        replace(aggregator.config, **record.choices)  # this only checks that the saved choices are valid options
    weights = saved.tensors(WEIGHTS) if saved.has(WEIGHTS) else {}
    try:
        aggregator.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(f"The weights in {saved.location} do not fit its {record.name} aggregator: {error}") from error
    if weights:
        aggregator.note_training(saved.config.base_model, saved.trained_rows)
    aggregator.was_saved = True
    return aggregator.eval()


def identity_of(aggregator: Aggregator) -> str:
    """Return a digest of the aggregator's class, options and weights, by which stored results are keyed."""
    cls = type(aggregator)
    # Classes from two saves may have one name. Their modules are named by their code.
    module = f"{cls.__module__}." if cls.__module__.startswith(REMOTE_PREFIX) else ""
    return fingerprint(aggregator, module + cls.__qualname__, repr(asdict(aggregator.config)))
