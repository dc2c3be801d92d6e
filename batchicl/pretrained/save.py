"""The files of a model with an LM. Each function writes its part, and returns that part of the config."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from batchicl.aggregators.base import REGISTRY, Aggregator
from batchicl.lm_predictor import LMPredictor
from batchicl.pretrained.load import trial_conditions
from batchicl.saved.folder import EXAMPLES, STATE, TOKENIZER, TRAINED_ROWS, UNLABELLED
from batchicl.saved.schema import (
    AggregatorRecord,
    CalibrationRecord,
    ExamplesFile,
    Settings,
    StateRecord,
    SummaryRecord,
    ThresholdRecord,
    TokenizerFile,
    Trials,
)
from batchicl.saved.writing import as_json
from batchicl.utils.location import WEIGHTS, Location
from batchicl.utils.tensors import tensor_bytes
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.model import identity, loading
from batchicl.wrappers.text.tokenizer import TextTokenizer


def write_aggregator(folder: Path, aggregator: Aggregator, choices: dict[str, Any] | None = None) -> dict[str, Any]:
    cls = type(aggregator)
    if getattr(REGISTRY.get(getattr(cls, "name", "")), "__qualname__", None) != cls.__qualname__:
        raise ValueError(f"To save {cls.__name__}, give it a name with @register('...').")
    if weights := aggregator.state_dict():
        (folder / WEIGHTS).write_bytes(tensor_bytes(weights))
    return {"aggregator": AggregatorRecord(name=cls.name, options=asdict(aggregator.config), choices=choices or {})}


def write_engine(folder: Path, engine: Engine, with_adapter: bool = True, **settings: Any) -> dict[str, Any]:
    """The base model and the encoder are only named. `settings` replace the engine's."""
    backbone = engine.backbone
    base_model = engine.origin.record().model_copy(update=identity.signature(backbone))
    if backbone.adapters and with_adapter:
        loading.write(backbone.model, base_model, folder)
    if not engine.has_base_tokenizer and (tokenizer := _own_tokenizer(engine.tokenizer, engine.origin)):
        (folder / TOKENIZER).write_text(as_json(tokenizer), encoding="utf-8")
    # Half precision that the hardware suggested is left for the next machine to decide.
    by_hardware = backbone.dtype.itemsize < 4 and backbone.dtype == engine.suggested_dtype and not backbone.is_int8
    encoder = engine.encoder and engine.encoder.origin.record()
    settings = {**engine.settings, "dtype": None if by_hardware else backbone.dtype_name, **settings}
    return {
        "base_model": base_model,
        "settings": Settings(**settings),
        "tokenizer": engine.tokenizer.record(),
        "encoder": encoder,
        "default_encoder": engine.default_encoder and (encoder or engine.default_encoder.record()),
    }


def write_trained_rows(folder: Path, rows: Collection[str]) -> None:
    if rows:
        (folder / TRAINED_ROWS).write_text(json.dumps(sorted(rows)), encoding="utf-8")


def write_examples(folder: Path, predictor: LMPredictor, include_state: bool) -> dict[str, Any]:
    """With what unlabelled texts showed, but never those texts."""
    task = predictor.task
    summary = None
    if tensors := predictor.summarise_unlabelled():
        (folder / UNLABELLED).write_bytes(tensor_bytes(tensors))
        summary = SummaryRecord(digest=task.unlabelled_digest, wordings=list(task.wordings))
    is_numeric = task.kind.has_classes and all(isinstance(label, np.number | np.bool_) for label in task.classes)
    prior = None if task.prior == "unlabelled" and not summary else task.prior
    examples = ExamplesFile(
        texts=[dict(zip(task.template.fields, text, strict=True)) for text in task.texts],
        off_topic=[dict(zip(task.template.fields, text, strict=True)) for text in task.off_topic],
        labels=task.plain_labels() if task.classes or task.schema is not None else task.answers,
        label_dtype=task.class_array().dtype.name if is_numeric else None,
        prior=list(prior.items()) if isinstance(prior, Mapping) else prior,
        unlabelled_summary=summary,
        calibration=_calibration_record(predictor),
        picked=sorted(task.picked),
        places=dict(task.places),
        confirmed=sorted(task.confirmed),
    )
    (folder / EXAMPLES).write_text(as_json(examples), encoding="utf-8")
    if not (include_state and (tensors := predictor.lm.as_tensors())):
        return {}
    (folder / STATE).write_bytes(tensor_bytes(tensors))
    engine = predictor.lm.engine
    trials = Trials(**engine.trials())
    return {"state": StateRecord(made_with=engine.identity(), trials=trials, tried_with=trial_conditions(engine))}


def _calibration_record(predictor: LMPredictor) -> CalibrationRecord | None:
    """A precision that cannot be kept is saved without a threshold, so that whoever loads it is refused as well."""
    threshold = None
    with suppress(ValueError):
        if found := predictor.abstention_threshold():
            threshold = ThresholdRecord(
                threshold=found.threshold, answered=found.answered, identity=predictor.identity()
            )
    if (calibration := predictor.calibration) is None:
        return None
    return CalibrationRecord(precision=calibration.precision, rows=list(calibration.rows), threshold=threshold)


def _own_tokenizer(tokenizer: TextTokenizer, base: Location) -> TokenizerFile | None:
    """None if loading the base model gives the same."""
    if folder := replace(base, local_files_only=True).folder:
        with suppress(OSError, ValueError):  # it has none, or one that needs its own code
            theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            if TextTokenizer(theirs).digest() == tokenizer.digest():
                return None
    if (backend := getattr(tokenizer.original, "backend_tokenizer", None)) is None:
        return None  # its rules are Python code, so loading can only compare a sample
    return TokenizerFile(rules=json.loads(backend.to_str()), special_tokens=tokenizer.original.special_tokens_map)
