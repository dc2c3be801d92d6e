"""The tokenizer, the chat template and the embeddings that an adapter brings with it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from batchicl.utils.location import Location, ModelRecord
from batchicl.utils.records import Record, read_json, validate
from batchicl.wrappers.model.adapter_names import PEFT_PREFIX

# An LM has this attribute once loading has resized or replaced its embeddings.
_MARK = "_batchicl_has_own_embeddings"


class _TokenizerConfig(Record):
    chat_template: str | list[dict[str, str]] | None = None


def adapters_tokenizer(adapter: Location, base_tokenizer: Any, **keywords: Any) -> Any:
    """Return the adapter's tokenizer, or else the base model's. It has the adapter's chat template, if there is one."""
    vocabulary_files = dict.fromkeys(["tokenizer.json", *base_tokenizer.vocab_files_names.values()])
    if not any(adapter.file(name) for name in vocabulary_files):
        base_tokenizer.chat_template = _lone_chat_template(adapter) or base_tokenizer.chat_template
        return base_tokenizer
    name, access = adapter.for_loaders()
    tokenizer = AutoTokenizer.from_pretrained(name, **access, **keywords)
    tokenizer.chat_template = tokenizer.chat_template or base_tokenizer.chat_template
    return tokenizer


def _lone_chat_template(adapter: Location) -> str | dict[str, str] | None:
    """Return the chat template of an adapter that has no vocabulary."""
    if path := adapter.file("chat_template.jinja"):
        return path.read_text(encoding="utf-8")
    path = adapter.file("tokenizer_config.json")
    template = validate(_TokenizerConfig, read_json(path), path).chat_template if path else None
    if isinstance(template, list):
        return {named["name"]: named["template"] for named in template}
    return template


def embedded_tokens(lm: Any) -> int:
    """Return the number of tokens that the LM has embeddings for."""
    return lm.get_input_embeddings().weight.shape[0]


def resize(lm: Any, tokens: int) -> None:
    """Give the LM embeddings for this many tokens. A new one is the mean of the others, the same at each load."""
    before = embedded_tokens(lm)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        lm.resize_token_embeddings(tokens, mean_resizing=False)
        for layer in (lm.get_input_embeddings(), lm.get_output_embeddings()):
            layer.weight[before:] = layer.weight[:before].mean(0)
    setattr(lm, _MARK, True)


def make_room(lm: Any, config: Any, weights: Mapping[str, Tensor]) -> None:
    """Prepare the LM for any embeddings among an adapter's weights, which may be for another number of tokens."""
    trained_copies = tuple(getattr(config, "modules_to_save", None) or ())
    layers = (lm.get_input_embeddings(), lm.get_output_embeddings())
    for path, layer in lm.named_modules():
        if layer not in layers:
            continue
        # The matrix lies deeper if the adapter also wraps the layer.
        inner_names = ("weight", "base_layer.weight", "token_adapter.base_layer.weight", "original_module.weight")
        names = (f"{PEFT_PREFIX}{path}.{inner}" for inner in inner_names)
        matrix = next((weights[name] for name in names if name in weights), None)
        if matrix is None:
            continue
        if len(matrix) != embedded_tokens(lm):
            resize(lm, len(matrix))
        is_kept_beside = path.endswith(trained_copies) and f"{PEFT_PREFIX}{path}.original_module.weight" not in weights
        if not is_kept_beside:
            layer.weight.data = layer.weight.data.clone()  # another LM may share what is about to be overwritten
            setattr(lm, _MARK, True)


def has_own_embeddings(lm: Any, base_model: ModelRecord) -> bool:
    """Tell whether an adapter has replaced the LM's embeddings, or anyone has resized them. The Hub is not asked."""
    if getattr(lm, _MARK, False):
        return True
    if folder := Location(base_model.name, base_model.revision, base_model.subfolder, local_files_only=True).folder:
        with suppress(OSError, ValueError, AttributeError):  # there is no configuration, or it needs its own code
            stored = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config(decoder=True)
            return stored.vocab_size != lm.config.get_text_config(decoder=True).vocab_size
    return False
