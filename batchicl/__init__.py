"""Order-invariant few-shot learning with any Hugging Face causal language model."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchicl.auto import AutoBatchICL

__all__ = ["AutoBatchICL"]


def __getattr__(name: str) -> Any:
    # Imported on demand, so that `batchicl --help` does not wait for torch and transformers.
    if name == "AutoBatchICL":
        from batchicl.auto import AutoBatchICL

        return AutoBatchICL
    raise AttributeError(f"module 'batchicl' has no attribute {name!r}")
