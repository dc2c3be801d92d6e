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


# An encoder is of no use where it has no token for this share of the letters, in so many of the texts.
MAX_UNKNOWN_SHARE, SAMPLE_TEXTS = 0.3, 100
_NEEDED = ("modules.json", "1_Pooling/config.json", LM_CONFIG, "tokenizer.json", "model.safetensors")


def fetch(location: Location, progress: bool) -> None:
    """So that a model that has loaded once works offline for any task. A failure shows if the encoder is needed."""
    folder = replace(location, local_files_only=True).folder
    if location.local_files_only or (folder and all((folder / name).exists() for name in _NEEDED)):
        return
    if progress:
        why = "(470 MB), for other languages" if location.name == MULTILINGUAL_ENCODER else f"(90 MB), {ENCODER_TASKS}"
        print(f"Downloading {location} {why}. To do without, pass encoder=False.", file=sys.stderr)
    name, access = location.for_loaders()
    with suppress(Exception):  # of whichever HTTP library this huggingface_hub uses
        snapshot_download(name, allow_patterns=["*.json", "vocab.txt", "model.safetensors"], **access)


class SentenceEncoder:
    """A sentence-transformers model that embeds texts as unit vectors."""

    def __init__(self, location: Location, device: torch.device, trust_remote_code: bool = False) -> None:
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.util import ORIGINAL_TRANSFORMER_MODELS

        if (
            is_hub_name(location.name)
            and "/" not in location.name
            and location.name.lower() not in ORIGINAL_TRANSFORMER_MODELS
        ):
            location = location.other(
                f"sentence-transformers/{location.name}", location.revision
            )  # as that library does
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
        if (transformer := self.model.transformers_model) is not None:
            check_encoder_weights(transformer, location)
        self.model.to(device)
        if other := {"image", "audio", "video"} & set(self.model.modalities):
            raise ValueError(f"{location} would open a text that names an {min(other)} file. Use a text encoder.")
        if "message" not in self.model.modalities and hasattr(self.model.tokenizer, "split_special_tokens"):
            self.model.tokenizer.split_special_tokens = True  # a "[SEP]" in a text stays text, but a chat needs its own
        self.origin = location.pinned()
        prompts = {name.lower(): prompt for name, prompt in self.model.prompts.items()}
        self._prompt = (
            None if self.model.default_prompt_name else prompts.get("classification") or prompts.get("query") or None
        )

    @property
    def weights(self) -> int:
        """This is the number of its weights, from which the time to read a text is reckoned."""
        return sum(weight.numel() for weight in self.model.parameters())

    def fingerprint(self) -> str:
        return fingerprint(self.model, *filter(None, [self._prompt, "message" in self.model.modalities]))

    def can_read(self, texts: Sequence[Fields]) -> bool:
        """Whether it knows their script."""
        if (unknown := getattr(self.model.tokenizer, "unk_token_id", None)) is None:
            return True
        sample = ["\n".join(text)[:1_000] for text in texts[:SAMPLE_TEXTS]]
        with _LOCK:
            found = self.model.tokenizer(sample or [""], return_offsets_mapping=True, verbose=False)
        lost = (
            text[slice(*span)]
            for text, tokens, spans in zip(sample, found["input_ids"], found.get("offset_mapping", ()), strict=False)
            for token, span in zip(tokens, spans, strict=True)
            if token == unknown
        )
        return sum(map(str.isalpha, "".join(lost))) <= MAX_UNKNOWN_SHARE * sum(map(str.isalpha, "".join(sample)))

    def parts(self) -> tuple[Any, Tokenizer]:
        """Copies of its transformers model and its tokenizer, for the caller to change."""
        tokenizer = Tokenizer.from_str(self.model.tokenizer.backend_tokenizer.to_str())
        return copy.deepcopy(self.model[0].auto_model), tokenizer

    @autocast.suspend()
    def embed(self, texts: Sequence[str]) -> Tensor:
        with _LOCK:
            embeddings = self.model.encode(
                list(texts), prompt=self._prompt, normalize_embeddings=True, show_progress_bar=False
            )
        return torch.as_tensor(embeddings)
