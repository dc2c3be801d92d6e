"""The networks that weigh the views: a gate for each task, and a prefix-LM transformer for each query.

The transformer has a cell for each row and class. It has no positions, and its weights are shared over classes, so it
is invariant to the order of the examples and equivariant to the order of the classes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad, scaled_dot_product_attention

from batchicl.aggregators.holdout import shares

# The transformer reads a balanced sample of this many examples' scores, or two a class. The views use every example.
MAX_SUPPORT = 256


@dataclass(frozen=True)
class SupportKV:
    """The examples' side of the transformer. Under a prefix-LM mask it does not depend on any query."""

    keys_values: list[tuple[Tensor, Tensor]]  # for each layer, two of [classes, heads, examples, head width]
    log_weights: Tensor  # [classes, 1, 1, examples]
    sizes: Tensor  # [classes, 2] the logarithms of the class's size and of the number of classes
    view_weights: Tensor  # [views] for the task as a whole


class Layer(nn.Module):
    """Attention within each class's column, and an MLP that sees the mean of the row."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)
        self.across_classes = nn.Linear(width, 2 * width, bias=False)
        self.mlp_in = nn.Linear(width, 2 * width)
        self.mlp_out = nn.Linear(2 * width, width)

    def keys_values(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.key_value(self.attention_norm(cells)).chunk(2, -1)
        return self._by_head(keys), self._by_head(values)

    def forward(self, cells: Tensor, keys: Tensor, values: Tensor, log_weights: Tensor) -> Tensor:
        """Cells [classes, rows, width] attend to the examples of their class's column, then pool along their row."""
        queries = self._by_head(self.query(self.attention_norm(cells)))
        attended = scaled_dot_product_attention(queries, keys, values, log_weights.to(queries.dtype))
        cells = cells + self.output(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(cells)
        return cells + self.mlp_out(nn.functional.gelu(self.mlp_in(normed) + self.across_classes(normed.mean(0))))

    def _by_head(self, cells: Tensor) -> Tensor:
        return cells.unflatten(-1, (self.heads, -1)).transpose(1, 2)


class ReaderNetwork(nn.Module):
    """All of the reader's trained weights. `ViewCombiner` applies them."""

    def __init__(self, views: int, width: int, layers: int, heads: int, trust_width: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(4 * views + 4, width), nn.GELU(), nn.Linear(width, width))
        self.layers = nn.ModuleList(Layer(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        # Training starts by fitting a fixed weighting.
        # The gate (saved as `trust`) adjusts it to a task, and the transformer to a query.
        self.fixed_weights = nn.Buffer(torch.full((views,), 2 / views))
        self.trust = ViewGate(views, trust_width) if trust_width else None
        self.view_weights = nn.Linear(width, views + 1)
        nn.init.zeros_(self.view_weights.weight)
        nn.init.zeros_(self.view_weights.bias)

    def masks_for(self, views: Tensor) -> dict[str, Tensor]:
        """By parameter, the entries that act only where one of these `views` applies. That is boolean [views]."""
        chosen = pad(views, (1, 0))  # after the overall scale
        masks = {"embed.0.weight": pad(views.repeat(4), (0, 4)), "trust.identities": views[:, None]}
        return masks | {"view_weights.weight": chosen[:, None], "view_weights.bias": chosen}

    def encode_support(self, scores: Tensor, targets: Tensor, weights: Tensor) -> SupportKV:
        """From the examples' leave-one-out scores [examples, classes, views]. Every prefix must be class-balanced."""
        classes = scores.shape[1]
        view_weights = self.fixed_weights
        if self.trust:
            view_weights = self.trust(view_weights, scores, targets, weights)
        scores, targets, weights = (part[: max(MAX_SUPPORT, 2 * classes)] for part in (scores, targets, weights))
        members = one_hot(targets, classes).T.to(weights)  # [classes, examples]
        totals = members @ weights
        sizes = torch.stack([totals, torch.full_like(totals, classes)], -1).clamp_max(LARGEST_SIZE).log1p()
        # In each column, the class's own examples get as much attention as all others, however many those are.
        balanced = weights / totals[targets]
        log_weights = (balanced * torch.where(members > 0, 1, 1 / (classes - 1))).log()[:, None, None]
        cells = self.embed_cells(scores, sizes, 2 * members - 1)
        keys_values: list[tuple[Tensor, Tensor]] = []
        for layer in self.layers:
            assert isinstance(layer, Layer)
            keys_values.append(layer.keys_values(cells))
            if len(keys_values) < len(self.layers):
                cells = layer(cells, *keys_values[-1], log_weights)
        return SupportKV(keys_values, log_weights, sizes, view_weights)

    def forward(self, support_kv: SupportKV, scores: Tensor) -> Tensor:
        """Logits [queries, classes] from scores [queries, classes, views]. A query never sees another."""
        cells = self.embed_cells(scores, support_kv.sizes, scores.new_zeros(scores.shape[1], len(scores)))
        for layer, (keys, values) in zip(self.layers, support_kv.keys_values, strict=True):
            cells = layer(cells, keys, values, support_kv.log_weights)
        return self.combine(support_kv, cells, scores)

    def combine(self, support_kv: SupportKV, cells: Tensor, scores: Tensor) -> Tensor:
        """Each query's weighted sum of its views."""
        choice = self.view_weights(self.norm(cells).mean(0))  # [queries, views + 1]
        weights = (support_kv.view_weights + 0.2 * choice[:, 1:]) * choice[:, :1].exp()
        return torch.einsum("qcv,qv->qc", scores, weights)

    def embed_cells(self, scores: Tensor, sizes: Tensor, signs: Tensor) -> Tensor:
        """[classes, rows, width]. `signs` [classes, rows] is 1 at an example's class, -1 elsewhere, 0 for a query."""
        best, second = scores.topk(2, dim=1).values.split(1, dim=1)
        margins = scores - torch.where(scores < best, best, second)  # the lead over the strongest other class
        both = torch.cat([scores, margins], -1).transpose(0, 1).asinh()
        signs = signs[..., None]
        sizes = sizes[:, None].expand(-1, len(scores), -1)
        return self.embed(torch.cat([both, both * signs, signs, signs.abs(), sizes - 1.5], -1))


ROUNDS = 2
# More examples a class, or classes, than were met in training are shown to the network as this.
LARGEST_SIZE = 20
_MERITS, _JOINT, _TASK = 6, 3, 5


class ViewGate(nn.Module):
    """Weighs the views by how well each labels the left-out examples.

    It has a token for each view. In each round that sees what the view would add to the weighting so far.
    """

    def __init__(self, views: int, width: int) -> None:
        super().__init__()
        self.identities = nn.Parameter(0.1 * torch.randn(views, width))
        self.embed = nn.Linear(_MERITS + _JOINT + _TASK, width)
        self.across_views = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 2))
        for weight in self.mlp[-1].parameters():
            nn.init.zeros_(weight)

    def forward(self, start: Tensor, scores: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """[views] Their weights, from those at the `start` and leave-one-out scores [examples, classes, views]."""
        truth = one_hot(targets, scores.shape[1]).to(scores)
        # A class's only example says nothing: left out, it has no class to be given.
        counted = (truth.sum(0)[targets] > 1) * shares(weights, targets)
        counted = counted / counted.sum().clamp_min(1e-9)
        sizes = torch.stack([weights.sum() / scores.shape[1], weights.new_tensor(scores.shape[1])])
        sizes = sizes.clamp_max(LARGEST_SIZE)
        evidence = (sizes.prod() / 16).sqrt()
        spread = scores.square().mean((0, 1)).add(1e-8).sqrt()  # [views]
        present = (spread > 1e-3).to(scores)
        units = scores / (spread + 0.05)
        merits = _merits(units, truth, counted, evidence, spread)
        current = start
        for _ in range(ROUNDS):
            log_probabilities = (scores @ current).log_softmax(-1)
            probabilities = log_probabilities.exp()
            slope = torch.einsum("n,nc,ncv->v", counted, truth - probabilities, units)
            joint = torch.stack([(3 * slope).asinh(), (3 * slope * evidence).asinh(), 3 * current * spread], -1)
            fit = torch.stack([counted @ (truth * probabilities).sum(1), counted @ -(truth * log_probabilities).sum(1)])
            task = torch.cat([sizes.log() - 1.5, fit.asinh(), counted.sum()[None]]).expand(len(start), -1)
            tokens = self.identities + self.embed(torch.cat([merits, joint.asinh(), task], -1))
            pooled = present @ nn.functional.gelu(tokens) / present.sum().clamp_min(1)
            factor, shift = self.mlp(tokens + self.across_views(pooled)).unbind(-1)
            current = current * factor.tanh().exp() + 0.1 * shift
        return current


def _merits(units: Tensor, truth: Tensor, counted: Tensor, evidence: Tensor, spread: Tensor) -> Tensor:
    """[views, measures] How well each view does alone."""
    right = torch.einsum("nc,ncv->nv", truth, units)
    lead = right - units.masked_fill(truth[..., None] > 0, -torch.inf).amax(1)
    mean = counted @ right
    clarity = mean / (counted @ (right - mean).square() + 0.05).sqrt()
    measures = [mean, clarity, clarity * evidence, counted @ lead, counted @ (3 * lead).tanh(), spread]
    return torch.stack(measures, -1).asinh()
