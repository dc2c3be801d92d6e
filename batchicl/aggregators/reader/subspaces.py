"""The space in which the mixture is fitted: a few principal subspaces of the unlabelled texts' latents."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from batchicl.aggregators.probes import Scaler
from batchicl.aggregators.reader.features import Features, LabelledFeatures, at_cue, over_text
from batchicl.task.template import Fields
from batchicl.utils import ngrams

# The states of each subspace. Any embeddings of a sentence encoder make one more.
STATES = at_cue(3, 4, 5), at_cue(6, 7, 8), over_text(4, 5, 6, 7)
# Near copies are found in the subspace of the states that are averaged over the text.
WHOLE_TEXT = 2
# Two texts count as two up to the first cosine, and as one from the second on. On tuning tasks, the latents of a text's
# fifth nearest have a cosine of 0.3 to 0.4 in a clean file, and of over 0.95 among notices from one template.
LATENT_COSINES, CHARACTER_COSINES = (0.6, 0.8), (0.2, 0.45)
MAX_COMPONENTS, TEXTS_PER_COMPONENT = 96, 4


@dataclass(frozen=True)
class Subspaces:
    """Unlabelled texts and examples, projected on the leading principal components of those texts.

    All but the scaler is in float64 on the CPU.
    """

    scaler: Scaler
    """It is fitted on the examples. A save holds it, and the texts' own mean would show which of them were read."""
    counts: Tensor
    """[texts] How much each text counts. Those of a group of near copies add up to about 1."""
    means: list[Tensor]  # for each subspace, [width]
    bases: list[Tensor]  # for each subspace, [width, components]
    texts: Tensor  # [subspaces, texts, components]

    @classmethod
    def fit(cls, texts: Features, labelled: LabelledFeatures) -> "Subspaces":
        scalers = [Scaler.fit(part, labelled.balanced) for part in parts_of(labelled.features)]
        scaler = Scaler(*(torch.cat([each.flatten() for each in parts]) for parts in zip(*scalers, strict=True)))
        units = [part.cpu().double() for part in standardise(texts, scaler)]
        counts = count_near_copies_once(texts.texts, units[WHOLE_TEXT])
        components = min(max(int(counts.sum()) // TEXTS_PER_COMPONENT, 1), MAX_COMPONENTS)
        means = [counts @ part / counts.sum() for part in units]
        centred = [part - mean for part, mean in zip(units, means, strict=True)]
        bases = [_leading_components(part * counts.sqrt()[:, None], components) for part in centred]
        points = torch.stack([part @ basis for part, basis in zip(centred, bases, strict=True)])
        return cls(scaler, counts, means, bases, points)

    def project(self, features: Features) -> Tensor:
        """Place other texts in the subspaces, as [subspaces, texts, components]."""
        parts = zip(standardise(features, self.scaler), self.means, self.bases, strict=True)
        return torch.stack([(part.cpu().double() - mean) @ basis for part, mean, basis in parts])


def count_near_copies_once(texts: Sequence[Fields], units: Tensor) -> Tensor:
    """Give each text one over its number of near copies, itself included. `units` [texts, width] are their latents.

    Near copies are alike in both latents and characters. By latents alone, all texts are alike if the examples are
    unlike them; by characters alone, all long texts are.
    """
    characters = ngrams.unit_rows(ngrams.counts(map("\n".join, texts), ngrams.characters))
    by_characters = np.interp((characters @ characters.T).toarray(), CHARACTER_COSINES, (0, 1))
    by_latents = np.interp((units @ units.T).numpy(), LATENT_COSINES, (0, 1))
    return 1 / torch.from_numpy(np.minimum(by_characters, by_latents)).sum(1).clamp_min(1)


def standardise(texts: Features, scaler: Scaler) -> list[Tensor]:
    """Give the texts' features for each subspace, as [texts, width] of unit length."""
    parts = [part.flatten(1) for part in parts_of(texts)]
    return [normalize(part) for part in scaler(torch.cat(parts, 1)).split([part.shape[1] for part in parts], 1)]


def parts_of(texts: Features) -> list[Tensor]:
    """Give the texts' raw features for each subspace, as [texts, states, hidden]."""
    states = texts.states.flatten(1, 2)
    return [states[:, chosen] for chosen in STATES] + [texts.embeddings[:, :1]] * texts.has_embeddings


def _leading_components(rows: Tensor, count: int) -> Tensor:
    """[width, count] There are usually fewer rows than columns, so this decomposes the rows' Gram matrix."""
    return normalize(rows.T @ torch.linalg.eigh(rows @ rows.T).eigenvectors[:, -count:], dim=0, eps=1e-3)
