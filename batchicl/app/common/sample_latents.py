"""The latents of a sample of a file, which are read with no task and kept in the disk cache."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from batchicl.aggregators.probes import Scaler
from batchicl.lm_model import LMModel
from batchicl.task.template import Fields
from batchicl.utils.hashing import digest_of, package_digest
from batchicl.utils.progress import progress_bar
from batchicl.utils.tensors import cached_tensors

# The texts are read and cached in shards, so that a sample that grows is not read again from its start. The size is a
# rough choice.
SHARD_ROWS = 100
# The start of a text is enough to tell which texts are alike. The length is a rough choice.
MAX_CHARACTERS = 1_000
# These bands of the LM's depth are used, at the prompt's last token and in the mean over the text. They are a rough
# choice.
LAST_TOKEN_BANDS = [5, 6, 7]
MEAN_BANDS = [2, 4, 6, 7]
# The weight of the sentence encoder against the latents, in the search for topics. It was chosen on tuning tasks.
ENCODER_WEIGHT = 2.0


def read_states(model: LMModel, texts: Sequence[Fields]) -> Tensor:
    """Return latents [texts, states, hidden] on the CPU. The prompt names no class, so they hold for any labels."""
    if not texts:
        return torch.empty(0)
    texts = [tuple(value[:MAX_CHARACTERS] for value in text) for text in texts]
    identity = digest_of(model.lm_identity(), package_digest())
    folder = model.disk_cache.open_folder("features")
    parts = []
    with progress_bar(len(texts), "Reading a sample", "text", enabled=model.progress) as bar:
        for start in range(0, len(texts), SHARD_ROWS):
            shard = texts[start : start + SHARD_ROWS]
            path = folder and folder / f"{digest_of(identity, shard)}.safetensors"
            parts.append(cached_tensors(path, partial(_read_shard, model, shard))["states"])
            bar.update(len(shard))
    return torch.cat(parts).float()


def standardise(states: Tensor) -> Tensor:
    """Standardise states [texts, states, hidden], and join each text's into one unit vector [texts, width]."""
    scaler = Scaler.fit(states, torch.full((len(states),), 1 / len(states)))
    return normalize(scaler(states), dim=-1).flatten(1) / states.shape[1] ** 0.5


@torch.no_grad()
def embed(model: LMModel, texts: Sequence[Fields]) -> np.ndarray:
    """Return embeddings [texts, width]: the LM's latents, beside those of any encoder that can read the texts."""
    parts = [standardise(read_states(model, texts))]
    if encoder := model.sentence_encoder(texts):
        embeddings = encoder.embed(["\n".join(text) for text in texts]).cpu()
        parts.append(ENCODER_WEIGHT * normalize(embeddings - embeddings.mean(0)))
    return torch.cat(parts, 1).numpy()


def _read_shard(model: LMModel, texts: Sequence[Fields]) -> dict[str, Tensor]:
    latents = torch.from_numpy(model.latents_without_task(texts))  # [texts, 2, bands, hidden]
    states = torch.cat([latents[:, 0, LAST_TOKEN_BANDS], latents[:, 1, MEAN_BANDS]], 1)
    return {"states": states.half()}
