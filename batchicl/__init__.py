"""Order-invariant few-shot learning with any Hugging Face causal language model."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchicl.auto import AutoBatchICL
    from batchicl.estimator import BatchICLClassifier

__all__ = ["AutoBatchICL", "BatchICLClassifier"]


def __getattr__(name: str) -> Any:
    # Imported on demand, so that `batchicl --help` does not wait for torch and transformers.
    if name == "AutoBatchICL":
        from batchicl.auto import AutoBatchICL

        return AutoBatchICL
    if name == "BatchICLClassifier":
        from batchicl.estimator import BatchICLClassifier

        return BatchICLClassifier
    raise AttributeError(f"module 'batchicl' has no attribute {name!r}")
