"""The files of a model with an LM. Each function writes its part, and returns that part of the config."""

import json
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer

from batchicl.lm_predictor import LMPredictor
from batchicl.pretrained import model_kwargs
from batchicl.pretrained.load import trial_conditions
from batchicl.saved.folder import EXAMPLES, STATE, TOKENIZER, TRAINED_ROWS, UNLABELLED
from batchicl.saved.schema import (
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
from batchicl.utils.location import Location, ModelRecord
from batchicl.utils.tensors import tensor_bytes
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.model import identity, loading, vocabulary
from batchicl.wrappers.model.origin import differs_from_checkpoint
from batchicl.wrappers.text.tokenizer import TextTokenizer


def write_engine(folder: Path, engine: Engine, **settings: Any) -> dict[str, Any]:
    """Write the engine's adapter, and its tokenizer if that is not the base model's.

    The base model and the encoder are only named. `settings` replace those of the engine.
    """
    backbone = engine.backbone.exact
    base_model = _base_model_record(engine)
    if backbone.adapters:
        loading.write(backbone.model, base_model, folder)
    tokenizer = None if engine.has_base_tokenizer else _own_tokenizer(engine.tokenizer, engine.origin)
    if tokenizer:
        (folder / TOKENIZER).write_text(as_json(tokenizer), encoding="utf-8")

    # Half precision that the hardware suggested is left for the next machine to decide.
    is_half = backbone.dtype.itemsize < torch.float32.itemsize and not backbone.is_int8
    is_suggested = is_half and backbone.dtype == engine.suggested_dtype
    dtype = None if is_suggested else backbone.dtype_name
    settings = {**engine.settings, "dtype": dtype, "model_kwargs": model_kwargs.to_save(engine), **settings}
    settings["offers_int8"] = engine.in_int8_if_offered.backbone.is_int8 and not backbone.is_int8

    encoder = engine.encoder.origin.record() if engine.encoder else None
    default_encoder = None
    if engine.default_encoder:
        default_encoder = encoder or engine.default_encoder.record()
    lm_was_changed = differs_from_checkpoint(backbone, engine.origin)
    if lm_was_changed:
        warnings.warn(
            f"The LM's weights are not those of {base_model.name} any more, and a save does not hold them. Save the LM "
            "and its tokenizer in one folder, and pass that as base_model= when you load.",
            stacklevel=2,
        )
    return {
        "lm_was_changed": lm_was_changed,
        "base_model": base_model,
        "settings": Settings(**settings),
        "tokenizer": engine.tokenizer.record(),
        "encoder": encoder,
        "default_encoder": default_encoder,
    }


def _base_model_record(engine: Engine) -> ModelRecord:
    """Return the base model's name and signature. Embeddings that are not its own are left out of the signature."""
    backbone = engine.backbone.exact
    record = engine.origin.record().model_copy(update=identity.signature(backbone))
    if not vocabulary.has_own_embeddings(backbone.base, record):
        return record
    if not backbone.adapters:
        warnings.warn(
            f"The LM's embeddings were resized, and a save only names {record.name}. Save the LM and its tokenizer in "
            "one folder, and pass that as base_model= when you load.",
            stacklevel=2,
        )
    _, *of_blocks = record.sketches or ()
    return record.model_copy(update={"sketches": (None, *of_blocks)})


def write_trained_rows(folder: Path, rows: Collection[str]) -> None:
    """Write the digests of the rows that the model's weights were trained on, if there are any."""
    if rows:
        (folder / TRAINED_ROWS).write_text(json.dumps(sorted(rows)), encoding="utf-8")


def write_examples(folder: Path, predictor: LMPredictor, include_state: bool) -> dict[str, Any]:
    """Write the examples and a summary of the unlabelled texts, but never those texts themselves.

    With `include_state`, also write the features and caches that spare a loaded model from reading its examples.
    """
    summary = _write_unlabelled_summary(folder, predictor)
    (folder / EXAMPLES).write_text(as_json(_examples_file(predictor, summary)), encoding="utf-8")
    return _write_state(folder, predictor) if include_state else {}


def _write_unlabelled_summary(folder: Path, predictor: LMPredictor) -> SummaryRecord | None:
    tensors = predictor.summarise_unlabelled()
    if not tensors:
        return None
    (folder / UNLABELLED).write_bytes(tensor_bytes(tensors))
    return SummaryRecord(digest=predictor.task.unlabelled_digest, wordings=list(predictor.task.wordings))


def _examples_file(predictor: LMPredictor, summary: SummaryRecord | None) -> ExamplesFile:
    task = predictor.task
    is_numeric = task.kind.has_classes and all(isinstance(label, np.number | np.bool_) for label in task.classes)
    # Without a summary, a loaded model would have nothing to estimate this prior from.
    prior = None if task.prior == "unlabelled" and not summary else task.prior
    return ExamplesFile(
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
        origins=list(task.stated_origins),
    )


def _write_state(folder: Path, predictor: LMPredictor) -> dict[str, Any]:
    tensors = predictor.lm.as_tensors()
    if not tensors:
        return {}
    (folder / STATE).write_bytes(tensor_bytes(tensors))
    engine = predictor.lm.engine
    trials = Trials(**engine.trials())
    return {"state": StateRecord(made_with=engine.identity(), trials=trials, tried_with=trial_conditions(engine))}


def _calibration_record(predictor: LMPredictor) -> CalibrationRecord | None:
    """Return the record of the predictor's calibration, if it has one.

    A target precision that cannot be met is saved without a threshold, so that whoever loads it is refused as well.
    """
    threshold = None
    with suppress(ValueError):
        if found := predictor.abstention_threshold():
            threshold = ThresholdRecord(
                threshold=found.threshold, answered=found.answered, identity=predictor.identity()
            )
    calibration = predictor.calibration
    if calibration is None:
        return None
    return CalibrationRecord(precision=calibration.precision, rows=list(calibration.rows), threshold=threshold)


def _own_tokenizer(tokenizer: TextTokenizer, base: Location) -> TokenizerFile | None:
    """Return the tokenizer as a file to save, or None if the base model has the same or it cannot be saved."""
    if folder := replace(base, local_files_only=True).folder:
        with suppress(OSError, ValueError):  # the base has no tokenizer, or one that needs its own code
            theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            if TextTokenizer(theirs).digest() == tokenizer.digest():
                return None
    backend = getattr(tokenizer.original, "backend_tokenizer", None)
    if backend is None:
        return None  # its rules are Python code, so loading can only compare a sample
    return TokenizerFile(rules=json.loads(backend.to_str()), special_tokens=tokenizer.original.special_tokens_map)
