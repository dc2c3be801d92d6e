"""An optional sentence encoder, which the reader consults beside the LM."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from batchicl.format.location import LM_CONFIG, Location
from batchicl.utils import autocast
from batchicl.utils.extras import require

# Each call sets the tokenizer's padding and truncation, so threads take turns.
_LOCK = threading.Lock()


class SentenceEncoder:
    """A sentence-transformers model that embeds texts as unit vectors."""

    def __init__(self, location: Location, device: torch.device, trust_remote_code: bool = False) -> None:
        require("encoder")
        from sentence_transformers import SentenceTransformer

        if not (location.file("modules.json") or location.file(LM_CONFIG)):
            raise ValueError(f"{location} is not a sentence encoder: it has neither modules.json nor {LM_CONFIG}.")
        name, access = location.for_loaders()
        self.model = SentenceTransformer(
            name,
            device=str(device),
            cache_folder=access.pop("cache_dir", None),
            trust_remote_code=trust_remote_code,
            model_kwargs={"dtype": torch.float32},
            processor_kwargs={"split_special_tokens": True},  # a "[SEP]" in a text stays text
            **access,
        )
        if other := {"image", "audio", "video"} & set(self.model.modalities):
            raise ValueError(f"{location} would open a text that names an {min(other)} file. Use a text encoder.")
        self.origin = location.pinned()

    @autocast.suspended()
    def embed(self, texts: Sequence[str]) -> Tensor:
        with _LOCK:
            embeddings = self.model.encode(list(texts), normalize_embeddings=True, show_progress_bar=False)
        return torch.as_tensor(embeddings)
