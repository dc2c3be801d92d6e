"""What the JSON files of a saved model hold."""

from typing import Annotated, Any, Self

from pydantic import Field, field_validator

from batchicl.task.spec import SavedLabel, TaskSpec
from batchicl.utils.location import ModelRecord
from batchicl.utils.records import Record


class Trials(Record):
    """The outcome of trying the fast routes on the base model, which is kept so that loading need not try again."""

    choice: tuple[str, str]
    why_not_parallel: str | None
    segmented: bool


class TokenizerRecord(Record):
    """The tokens of a sample text and the chat template, by which loading tells whether a tokenizer is the same."""

    sample: list[int]
    chat_template: str | dict[str, Any] | None


class Settings(Record):
    """The loading options that a save keeps."""

    route: str = "auto"
    chat: bool | None = None
    batch_tokens: int | None = None
    blocks: str | None = None
    dtype: str | None = None
    offers_int8: bool = False
    """If true, the reader runs in int8 where it can, and everything else in `dtype`."""
    model_kwargs: dict[str, Any] | None = None
    """These keywords went to transformers when the LM was loaded, such as its quantisation. They are JSON data."""


class CodeRecord(Record):
    """What a receiver needs for an aggregator that is not built in. The config's files show if its code is there."""

    class_name: str
    module: str | None = None
    """An installed package has the class in this module. The name is only shown, and never imported."""
    packages: list[str] = Field(default=[])
    """The class needs these distributions."""


class AggregatorRecord(Record):
    """The aggregator's name, its options, and the choices that it made when it was fitted."""

    name: str
    options: dict[str, Any]
    choices: dict[str, Any]
    kinds: tuple[str, ...] = ()
    """The aggregator serves these kinds of task. The card of a save that has no task shows one of them."""
    code: CodeRecord | None = None


class TrainingRecord(Record):
    """The figures that a training run printed."""

    measured_on: str
    measures: list[tuple[str, float, float, float]]
    """Each measure has its name, its mean before training, its mean after training, and the margin of error."""
    minutes: float
    kept: bool
    """Whether the trained weights were kept, and not those from before training."""
    run: list[str] = Field(default=[])


class StateRecord(Record):
    """The model that the saved state was made with, and the trials of its routes."""

    made_with: dict[str, Any]
    trials: Trials
    tried_with: list[str]


class PrecisionTargetRecord(Record):
    """A threshold without the rows that it was set on, as a student has it."""

    precision: float
    threshold: float
    answered: float


class StudentRecord(Record):
    """Everything about a student except its tables. A text appears only as a short hash."""

    agreement: float
    """The student gave the teacher's answer, or if it is `judged_by_labels` the label, on this share of `held_out`."""
    held_out: int
    teacher_answers: int
    log_prior: list[float]
    class_sizes: list[int]
    label_threshold: float
    usual_lengths: list[int]
    exact_matches: dict[str, tuple[int, ...]]
    trained_rows: list[str]
    precision_target: PrecisionTargetRecord | None = None
    encoder_share: float = 0.0
    """A fine-tuned encoder's logits have this weight beside those of the tables."""
    encoder_margin: float | None = None
    """The encoder reads a text only if the tables' margin is under this. With None, it reads all."""
    labelled_texts: int = 0
    """The student learned from this many distinct texts that came with labels, beside any teacher's examples."""
    judged_by_labels: bool = False
    has_labelled_rows: bool = False
    """Whether the file of tables has the hashes of those texts, which are too many for the config."""

    @classmethod
    def blank(cls, classes: int) -> Self:
        """Return the record of a student that has learned nothing yet of so many classes."""
        return cls(
            agreement=0,
            held_out=0,
            teacher_answers=0,
            log_prior=[0.0] * classes,
            class_sizes=[0] * classes,
            label_threshold=0.5,
            usual_lengths=[],
            exact_matches={},
            trained_rows=[],
        )

    def with_changes(self, **changes: Any) -> Self:
        """Return a copy with other values for some fields."""
        return self.model_copy(update=changes)

    def describe_figure(self) -> str:
        """Return a sentence that says how well the student did on held-out texts, and against what."""
        held_out = f"{self.held_out:,} held-out texts"
        if self.judged_by_labels:
            return f"Its accuracy against the given labels is {self.agreement:.1%} on {held_out}."
        return f"It agrees with the LM on {self.agreement:.1%} of {held_out}."


class Config(Record):
    """The contents of batchicl_config.json."""

    format: int
    written_by: str = ""
    base_model: ModelRecord
    lm_was_changed: bool = False
    """The LM had other weights than the checkpoint that `base_model` names, so whoever loads this has to supply it."""
    settings: Settings
    tokenizer: TokenizerRecord | None
    encoder: ModelRecord | None
    default_encoder: ModelRecord | None = None
    """The model takes this encoder for a task of many classes or several fields. `encoder` is the saved task's."""
    aggregator: AggregatorRecord | None
    task: TaskSpec | None
    training: TrainingRecord | None = None
    state: StateRecord | None = None
    student: StudentRecord | None = None
    files: list[str]
    checksums: dict[str, str]

    @field_validator("task")
    @classmethod
    def _is_whole(cls, task: TaskSpec | None) -> TaskSpec | None:
        for part in ("kind", "template", "instruction", "classes", "label_names"):
            if task and getattr(task, part) is None:
                raise ValueError(f"it lacks task.{part}")
        return task


class ThresholdRecord(Record):
    """The confidence under which a model abstains, and the share of calibration rows that it then answers."""

    threshold: float
    answered: float
    identity: dict[str, Any]
    """The identity describes the model that the threshold was set for."""


class CalibrationRecord(Record):
    """A target precision, with the calibration rows and the threshold that was set on them."""

    precision: float
    rows: list[tuple[tuple[str, ...], tuple[SavedLabel, ...], float | None]]
    threshold: ThresholdRecord | None


class SummaryRecord(Record):
    """The summary of the unlabelled texts, apart from its arrays, which are in batchicl_unlabelled.safetensors."""

    digest: str
    wordings: list[str]


class ExamplesFile(Record):
    """The contents of batchicl_examples.json."""

    texts: list[dict[str, Any]]
    labels: list[Any]
    label_dtype: str | None
    off_topic: list[dict[str, Any]] = Field(default=[])
    prior: str | list[tuple[SavedLabel, float]] | None = None
    unlabelled_summary: SummaryRecord | None = None
    calibration: CalibrationRecord | None = None
    picked: list[str] = Field(default=[])
    places: dict[str, str] = Field(default={})
    """Each row has its name by its text's digest. Names hold file names and ids, so they go only where the texts go."""
    confirmed: list[str] = Field(default=[])
    origins: list[tuple[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]]] = Field(default=[])
    """Each example has its source and its weight. The list is empty if all are a person's, with a weight of 1."""
    unlabelled: list[dict[str, Any]] = Field(default=[], exclude=True)
    """Unlabelled texts are never written. They are read only from a save of an earlier format."""


class TokenizerFile(Record):
    """The contents of batchicl_tokenizer.json."""

    rules: dict[str, Any]
    special_tokens: dict[str, Any]
