"""A sentence encoder, which the reader consults beside the LM."""

import copy
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from torch import Tensor

from batchicl.options import ENCODER_TASKS, MULTILINGUAL_ENCODER
from batchicl.task.template import Fields
from batchicl.utils import autocast
from batchicl.utils.location import LM_CONFIG, Location, is_hub_name
from batchicl.utils.tensors import fingerprint
from batchicl.wrappers.model.weights import check_encoder_weights

# Each call sets the tokenizer's padding and truncation, so threads take turns.
_LOCK = threading.Lock()

# An encoder cannot read texts in which it has no token for more than this share of the letters. A foreign script
# loses nearly all of its letters and a known one nearly none, so this is a rough choice, not tuned.
MAX_UNKNOWN_SHARE = 0.3
# That share is counted on the start of the first few texts. Both sizes are rough choices that bound the work.
SAMPLE_TEXTS = 100
SAMPLE_CHARACTERS = 1_000
_NEEDED_FILES = ("modules.json", "1_Pooling/config.json", LM_CONFIG, "tokenizer.json", "model.safetensors")


def _with_default_owner(location: Location) -> Location:
    """Put "sentence-transformers/" before a Hub name that has no owner, as that library does."""
    from sentence_transformers.util import ORIGINAL_TRANSFORMER_MODELS

    name = location.name
    if is_hub_name(name) and "/" not in name and name.lower() not in ORIGINAL_TRANSFORMER_MODELS:
        return location.other(f"sentence-transformers/{name}", location.revision)
    return location


def _choose_prompt(model: Any) -> str | None:
    """Return the encoder's prompt for classification or else for queries, unless it applies a default by itself."""
    if model.default_prompt_name:
        return None
    prompts = {name.lower(): prompt for name, prompt in model.prompts.items()}
    return prompts.get("classification") or prompts.get("query") or None


def _count_letters(text: str) -> int:
    return sum(map(str.isalpha, text))


_HOW_TO_DO_WITHOUT = "To do without, pass encoder=False (--encoder none)."


def fetch(location: Location, progress: bool) -> None:
    """Download an encoder ahead of need, so that a model that has loaded once works offline for any task.

    A failure is silent here. It shows later, if the encoder is needed.
    """
    folder = replace(location, local_files_only=True).folder
    is_cached = folder is not None and all((folder / name).exists() for name in _NEEDED_FILES)
    if location.local_files_only or is_cached:
        return
    if progress:
        why = "(470 MB), for other languages" if location.name == MULTILINGUAL_ENCODER else f"(90 MB), {ENCODER_TASKS}"
        print(
            f"Downloading {location} {why}, so that it is there if a task needs it. {_HOW_TO_DO_WITHOUT}",
            file=sys.stderr,
        )
    name, access = location.for_loaders()
    with suppress(Exception):  # the errors' classes depend on huggingface_hub's HTTP library
        snapshot_download(name, allow_patterns=["*.json", "vocab.txt", "model.safetensors"], **access)


class SentenceEncoder:
    """This class wraps a sentence-transformers model, and embeds texts as unit vectors."""

    def __init__(self, location: Location, device: torch.device, trust_remote_code: bool = False) -> None:
        from sentence_transformers import SentenceTransformer

        location = _with_default_owner(location)
        if not (location.file("modules.json") or location.file(LM_CONFIG)):
            raise ValueError(f"{location} is not a sentence encoder: it has neither modules.json nor {LM_CONFIG}.")
        name, access = location.for_loaders()
        self.model = SentenceTransformer(
            name,
            device="cpu",  # a move may replace the weights, and with them the flags that are checked below
            cache_folder=access.pop("cache_dir", None),
            trust_remote_code=trust_remote_code,
            model_kwargs={
                "dtype": torch.float32,
                "use_kernels": False,  # a GPU would fetch them from the Hub
                "ignore_mismatched_sizes": True,  # they are refused below, with those that are missing
            },
            **access,
        )
        transformer = self.model.transformers_model
        if transformer is not None:
            check_encoder_weights(transformer, location)
        self.model.to(device)
        media = {"image", "audio", "video"} & set(self.model.modalities)
        if media:
            raise ValueError(f"{location} would open a text that names an {min(media)} file. Use a text encoder.")
        if "message" not in self.model.modalities and hasattr(self.model.tokenizer, "split_special_tokens"):
            self.model.tokenizer.split_special_tokens = True  # a "[SEP]" in a text stays text, but a chat needs its own
        self.origin = location.pinned()
        self._prompt = _choose_prompt(self.model)

    @property
    def weights(self) -> int:
        """The encoder has this many weights, from which the time to read a text is estimated."""
        return sum(weight.numel() for weight in self.model.parameters())

    def fingerprint(self) -> str:
        """Return a digest of the weights, and of the prompt and the chat format where the encoder has them."""
        is_chat = "message" in self.model.modalities
        settings = [setting for setting in (self._prompt, is_chat) if setting]
        return fingerprint(self.model, *settings)

    def can_read(self, texts: Sequence[Fields]) -> bool:
        """Return whether the encoder has tokens for the script of these texts."""
        unknown_id = getattr(self.model.tokenizer, "unk_token_id", None)
        if unknown_id is None:
            return True
        sample = ["\n".join(text)[:SAMPLE_CHARACTERS] for text in texts[:SAMPLE_TEXTS]]
        with _LOCK:
            encoded = self.model.tokenizer(sample or [""], return_offsets_mapping=True, verbose=False)
        unknown_letters = 0
        for text, tokens, spans in zip(sample, encoded["input_ids"], encoded.get("offset_mapping", ()), strict=False):
            for token, (start, stop) in zip(tokens, spans, strict=True):
                if token == unknown_id:
                    unknown_letters += _count_letters(text[start:stop])
        return unknown_letters <= MAX_UNKNOWN_SHARE * sum(map(_count_letters, sample))

    def parts(self) -> tuple[Any, Tokenizer]:
        """Return copies of the encoder's transformers model and tokenizer, which the caller may change."""
        tokenizer = Tokenizer.from_str(self.model.tokenizer.backend_tokenizer.to_str())
        return copy.deepcopy(self.model[0].auto_model), tokenizer

    @autocast.suspend()
    def embed(self, texts: Sequence[str]) -> Tensor:
        """Return the texts' embeddings [texts, width], each of unit length."""
        with _LOCK:
            embeddings = self.model.encode(
                list(texts), prompt=self._prompt, normalize_embeddings=True, show_progress_bar=False
            )
        return torch.as_tensor(embeddings)
