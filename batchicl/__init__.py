"""Order-invariant few-shot learning with any Hugging Face causal language model."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchicl.app.answering.batches import BatchPredictor
    from batchicl.app.teaching.chat_teacher import ChatTeacher
    from batchicl.app.teaching.student import Student
    from batchicl.auto import AutoBatchICL
    from batchicl.estimator import BatchICLClassifier

# ONNX Runtime reads this when it is imported, and otherwise reports to its makers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["AutoBatchICL", "BatchICLClassifier", "BatchPredictor", "ChatTeacher", "Student"]
_MODULES = {
    "AutoBatchICL": "auto",
    "BatchICLClassifier": "estimator",
    "BatchPredictor": "app.answering.batches",
    "ChatTeacher": "app.teaching.chat_teacher",
    "Student": "app.teaching.student",
}


def __getattr__(name: str) -> Any:
    # Imported on demand, so that `batchicl --help` and a student do not wait for torch and transformers.
    if name in _MODULES:
        return getattr(import_module(f"batchicl.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'batchicl' has no attribute {name!r}")
