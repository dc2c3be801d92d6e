"""What the JSON files of a saved model hold, and how those of earlier formats are brought up to date."""

from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

FORMAT = 4

Parsed = TypeVar("Parsed")


def _scalar(value: Any) -> Any:
    if not isinstance(value, str | int | float | np.generic):
        raise ValueError("not a label")
    return value


SavedLabel = Annotated[Any, AfterValidator(_scalar)]
"""A union of types would convert booleans, enums and NumPy's numbers."""


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class ModelRecord(_Record):
    """Names a base model or an encoder."""

    name: str
    revision: str | None
    subfolder: str | None = None
    architecture: str | None = None
    sketches: tuple[Annotated[list[float], Field(min_length=8, max_length=8)] | None, ...] | None = None
    """A few numbers from its weights, which tell it from another model of that architecture."""

    @model_validator(mode="after")
    def _has_both_sketches(self) -> Self:
        if self.architecture and len(self.sketches or ()) != 2:
            raise ValueError("it needs two sketches")
        return self


class Settings(_Record):
    """The loading options that a save keeps."""

    route: str = "auto"
    chat: bool | None = None
    batch_tokens: int | None = None
    blocks: str | None = None
    dtype: str | None = None


class TokenizerRecord(_Record):
    sample: list[int]
    chat_template: str | dict[str, Any] | None


class AggregatorRecord(_Record):
    name: str
    options: dict[str, Any]
    choices: dict[str, Any]


class TaskRecord(_Record):
    """A task without its examples. Labels are values in lists, never keys, so they keep their types."""

    kind: str
    instruction: str
    template: str
    list_labels: bool | None
    classes: list[SavedLabel]
    label_names: list[tuple[SavedLabel | None, str]]
    descriptions: list[tuple[SavedLabel, str]] = []
    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    label_order: list[SavedLabel] | None = None


class TrainingRecord(_Record):
    """What a training run printed."""

    measured_on: str
    measures: list[tuple[str, float, float, float]]
    """Each one's name, its mean before and after, and the margin of error."""
    minutes: float
    kept: bool
    run: list[str] = []


class Trials(_Record):
    """What the trials of the routes found."""

    choice: tuple[str, str]
    why_not_parallel: str | None
    segmented: bool


class StateRecord(_Record):
    made_with: dict[str, Any]
    trials: Trials
    tried_with: list[str]


class PromiseRecord(_Record):
    """A threshold without the rows that it was set on, as a student and format 2 have it."""

    precision: float
    threshold: float
    answered: float


class StudentRecord(_Record):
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
    promise: PromiseRecord | None = None
    encoder_share: float = 0.0
    """The weight of a fine-tuned encoder's logits, beside the tables'."""


class Config(_Record):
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
    task: TaskRecord | None
    training: TrainingRecord | None = None
    state: StateRecord | None = None
    student: StudentRecord | None = None
    files: list[str]
    checksums: dict[str, str]


class ThresholdRecord(_Record):
    threshold: float
    answered: float
    identity: dict[str, Any]
    """Of the model that it was set for."""


class CalibrationRecord(_Record):
    precision: float
    rows: list[tuple[tuple[str, ...], tuple[SavedLabel, ...], float | None]]
    threshold: ThresholdRecord | None


class SummaryRecord(_Record):
    digest: str
    wordings: list[str]


class ExamplesFile(_Record):
    """batchicl_examples.json. Only format 2 has `unlabelled` and `promise`."""

    texts: list[dict[str, Any]]
    labels: list[Any]
    label_dtype: str | None
    off_topic: list[dict[str, Any]] = []
    prior: str | list[tuple[SavedLabel, float]] | None = None
    unlabelled_summary: SummaryRecord | None = None
    calibration: CalibrationRecord | None = None
    picked: list[str] = []
    unlabelled: list[dict[str, Any]] = Field(default=[], exclude=True)
    promise: PromiseRecord | None = Field(default=None, exclude=True)


class TokenizerFile(_Record):
    """batchicl_tokenizer.json"""

    rules: dict[str, Any]
    special_tokens: dict[str, Any]


class AdapterConfig(_Record):
    """As much of PEFT's adapter_config.json as shows that it is one."""

    peft_type: str
    base_model_name_or_path: str | None = None
    revision: str | None = None


class _Version(_Record):
    format: int


# Readers in format 1 did not list their views. These are the ones that they had.
_BROAD = [5, 6, 6, 7, 7, 11, 13, 15, 16]
_RIDGES = [(states, 0.3, 2.0) for states in ([3, 4], [5], [6], [7, 8], [9, 10], [11, 12, 13], [14, 15, 16])]
FORMAT_1_VIEWS = [
    *(
        {"view": "ridge", "version": 1, "states": states, "penalty": penalty, "wording_weight": weight}
        for states, penalty, weight in [*_RIDGES, (_BROAD, 0.1, 2.0), (_BROAD, 3.0, 2.0), (_BROAD, 0.3, 1e-3)]
    ),
    *({"view": "wording", "version": 1, "states": states} for states in ([6, 7], [13, 14, 15, 16])),
    *({"view": "opinion", "version": 1, "all_tokens": all_tokens} for all_tokens in (False, True)),
]


def current_config(data: Any, path: Path) -> Config:
    if (version := validated(_Version, data, path).format) > FORMAT:
        raise ValueError(f"{path} has format {version}, but this batchicl reads up to {FORMAT}. Upgrade batchicl.")
    if version == 1:
        data = data | {"tokenizer": None, "encoder": None, "checksums": {}}
    return validated(Config, data, path)


def current_tables(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A student of format 3 lists the `terms` that it knows, and has one more row for all others."""
    arrays = dict(arrays)
    for part in range(sum(name.endswith(".terms") for name in arrays)):
        terms = arrays.pop(f"{part}.terms")
        is_hashed = part % 3 < 2  # each field's third table has every token
        rows = np.full(2**18 if is_hashed else len(terms), len(terms))
        rows[terms] = np.arange(len(terms))
        arrays |= {name: arrays[name][rows] for name in (f"{part}.idf", f"{part}.coef")}
    return arrays


def validated(kind: type[Parsed], data: Any, source: Path | str) -> Parsed:
    """The JSON data as this type, or an error that names the first place where it is not."""
    try:
        return TypeAdapter(kind).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first["loc"]).lstrip(".")
        problem = (
            f"it lacks {place}" if first["type"] == "missing" else f"{place or 'its content'} is of the wrong kind"
        )
        raise ValueError(f"{source} is damaged: {problem}.") from None
