"""The space in which the mixture is fitted: a few principal subspaces of the unlabelled texts' latents.

The constants are rough choices, except where a comment gives a measurement.
"""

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

# Each of these groups of states makes one subspace: the cue at middle depth, the cue late, and the whole text. Any
# sentence embeddings make one more. Saved rules depend on the groups.
STATES = (at_cue(3, 4, 5), at_cue(6, 7, 8), over_text(4, 5, 6, 7))
# Near copies are found in this subspace, whose states are averaged over the text.
WHOLE_TEXT = 2
# Two texts are distinct if their latents' cosine is below this range, and copies if it is above, with a linear ramp
# in between. On tuning tasks, a text's fifth nearest has a cosine of 0.3 to 0.4 in a clean file, and of over 0.95 among
# notices from one template.
LATENT_COSINES = (0.6, 0.8)
# The cosine of two texts' character n-grams ramps from distinct to copies over this range.
CHARACTER_COSINES = (0.2, 0.45)
# A subspace gets one component for every so many distinct texts, so that its covariance can be estimated.
TEXTS_PER_COMPONENT = 4
# A subspace has at most this many components. More added nothing in trials.
MAX_COMPONENTS = 96


@dataclass(frozen=True)
class Subspaces:
    """The subspaces are spanned by the unlabelled texts' leading principal components.

    All fields but the scaler are in float64 on the CPU.
    """

    scaler: Scaler
    """For privacy, the scaler is fitted on the examples. A save holds it, and the unlabelled texts' mean would reveal
    which of them were read."""
    counts: Tensor
    """The counts [texts] say how much each text counts. Those of a group of near copies add up to about 1."""
    means: list[Tensor]  # for each subspace, [width]
    bases: list[Tensor]  # for each subspace, [width, components]
    texts: Tensor  # [subspaces, texts, components]

    @classmethod
    def fit(cls, texts: Features, labelled: LabelledFeatures) -> "Subspaces":
        """Find the principal components of the unlabelled `texts`, and project those texts on them."""
        scaler = _fit_scaler(labelled)
        units = [part.cpu().double() for part in standardise(texts, scaler)]
        counts = count_near_copies_once(texts.texts, units[WHOLE_TEXT])
        components = min(max(int(counts.sum()) // TEXTS_PER_COMPONENT, 1), MAX_COMPONENTS)
        means = [counts @ part / counts.sum() for part in units]
        centred = [part.sub_(mean) for part, mean in zip(units, means, strict=True)]  # in place, since they are large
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
    near_copies = torch.from_numpy(np.minimum(by_characters, by_latents)).sum(1)
    return 1 / near_copies.clamp_min(1)


def standardise(texts: Features, scaler: Scaler) -> list[Tensor]:
    """Return the texts' standardised features for each subspace, as [texts, width] of unit length."""
    parts = [part.flatten(1) for part in parts_of(texts)]
    widths = [part.shape[1] for part in parts]
    scaled = scaler(torch.cat(parts, 1))
    return [normalize(part) for part in scaled.split(widths, 1)]


def parts_of(texts: Features) -> list[Tensor]:
    """Return the texts' raw features for each subspace, as [texts, states, hidden]."""
    states = texts.states.flatten(1, 2)
    parts = [states[:, chosen] for chosen in STATES]
    if texts.has_embeddings:
        parts.append(texts.embeddings[:, :1])
    return parts


def _fit_scaler(labelled: LabelledFeatures) -> Scaler:
    """Fit a scaler for each subspace on the examples, and join them into one for all the features side by side."""
    scalers = [Scaler.fit(part, labelled.balanced) for part in parts_of(labelled.features)]
    centre = torch.cat([scaler.centre.flatten() for scaler in scalers])
    scale = torch.cat([scaler.scale.flatten() for scaler in scalers])
    return Scaler(centre, scale)


def _leading_components(rows: Tensor, count: int) -> Tensor:
    """Return the rows' leading principal directions [width, count].

    There are usually fewer rows than columns, so this decomposes the rows' Gram matrix.
    """
    eigenvectors = torch.linalg.eigh(rows @ rows.T).eigenvectors[:, -count:]
    return normalize(rows.T @ eigenvectors, dim=0, eps=1e-3)
