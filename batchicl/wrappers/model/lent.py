"""An LM that the caller has loaded and lends as a save's base model. It stays as it was."""

from typing import Any

from torch import nn
from transformers import PreTrainedTokenizerBase

from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.model.twins import twin_of


def split(base_model: Any) -> tuple[Any, Any]:
    """Return the LM and the tokenizer of a `base_model` that is no name. A lone LM has None as its tokenizer."""
    is_pair = isinstance(base_model, tuple | list) and len(base_model) == 2
    lm, tokenizer = base_model if is_pair else (base_model, None)
    if not isinstance(lm, nn.Module) or not isinstance(tokenizer, PreTrainedTokenizerBase | None):
        kinds = ", ".join(type(part).__name__ for part in (base_model if is_pair else [base_model]))
        raise TypeError(f"base_model must be a name, a folder, a loaded LM or a pair (lm, tokenizer), not {kinds}.")
    return lm, tokenizer


def bare_twin(backbone: Backbone) -> Any:
    """Return a copy of the LM without its adapter, which shares the weight matrices and so takes almost no memory.

    PEFT replaces modules, freezes weights and may overwrite biases, so an adapter goes on such a copy.
    """
    model = backbone.model
    if backbone.adapters and not hasattr(model, "unload"):
        raise ValueError("The save has an adapter, and base_model has one that cannot be left out. Pass a plain LM.")
    twin = twin_of(model, copied=[weight for weight in model.parameters() if weight.ndim == 1])
    return twin.unload() if backbone.adapters else twin
