"""What the JSON files of a saved model hold."""

from typing import Any

from pydantic import Field, field_validator

from batchicl.task.spec import SavedLabel, TaskSpec
from batchicl.utils.location import ModelRecord
from batchicl.utils.records import Record


class Trials(Record):
    """What the trials of the routes found."""

    choice: tuple[str, str]
    why_not_parallel: str | None
    segmented: bool


class TokenizerRecord(Record):
    sample: list[int]
    chat_template: str | dict[str, Any] | None


class Settings(Record):
    """The loading options that a save keeps."""

    route: str = "auto"
    chat: bool | None = None
    batch_tokens: int | None = None
    blocks: str | None = None
    dtype: str | None = None


class AggregatorRecord(Record):
    name: str
    options: dict[str, Any]
    choices: dict[str, Any]


class TrainingRecord(Record):
    """What a training run printed."""

    measured_on: str
    measures: list[tuple[str, float, float, float]]
    """Each one's name, its mean before and after, and the margin of error."""
    minutes: float
    kept: bool
    run: list[str] = Field(default=[])


class StateRecord(Record):
    made_with: dict[str, Any]
    trials: Trials
    tried_with: list[str]


class PrecisionTargetRecord(Record):
    """A threshold without the rows that it was set on, as a student has it."""

    precision: float
    threshold: float
    answered: float


class StudentRecord(Record):
    """All of a student but its tables. A text appears only as a short hash."""

    agreement: float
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
    """The weight of a fine-tuned encoder's logits, beside the tables'."""
    encoder_margin: float | None = None
    """The encoder reads a text only if the tables' margin is under this. With None, it reads all."""


class Config(Record):
    """batchicl_config.json"""

    format: int
    written_by: str = ""
    base_model: ModelRecord
    settings: Settings
    tokenizer: TokenizerRecord | None
    encoder: ModelRecord | None
    default_encoder: ModelRecord | None = None
    """The one that it takes for a task of many classes or several fields. `encoder` is that of the saved task."""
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
    threshold: float
    answered: float
    identity: dict[str, Any]
    """Of the model that it was set for."""


class CalibrationRecord(Record):
    precision: float
    rows: list[tuple[tuple[str, ...], tuple[SavedLabel, ...], float | None]]
    threshold: ThresholdRecord | None


class SummaryRecord(Record):
    digest: str
    wordings: list[str]


class ExamplesFile(Record):
    """batchicl_examples.json"""

    texts: list[dict[str, Any]]
    labels: list[Any]
    label_dtype: str | None
    off_topic: list[dict[str, Any]] = Field(default=[])
    prior: str | list[tuple[SavedLabel, float]] | None = None
    unlabelled_summary: SummaryRecord | None = None
    calibration: CalibrationRecord | None = None
    picked: list[str] = Field(default=[])
    places: dict[str, str] = Field(default={})
    """The rows' names, by their texts' digests. They hold file names and ids, so they go only where the texts go."""
    confirmed: list[str] = Field(default=[])
    unlabelled: list[dict[str, Any]] = Field(default=[], exclude=True)
    """They are never written, and only come of a migration."""


class TokenizerFile(Record):
    """batchicl_tokenizer.json"""

    rules: dict[str, Any]
    special_tokens: dict[str, Any]
