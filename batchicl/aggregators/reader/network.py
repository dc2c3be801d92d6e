"""The reader's trained weights: fixed weights for the views, a gate for each task, and a transformer for each query.

The docs call that transformer the prefix LM, after its attention mask. It reads scores, and is not a language model.
The constants are rough choices, not tuned.

The transformer works on a grid of cells, with a row for each text and a column for each class. Within a column, every
cell attends to the examples' cells and to no query's, which is a prefix-LM mask. There are no positions, and the
weights are shared over classes, so it is invariant to the examples' order and equivariant to the classes' order.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, one_hot, pad, scaled_dot_product_attention

from batchicl.aggregators.reader.gate import LARGEST_SIZE, USUAL_LOG_SIZE, ViewGate

# The transformer reads the scores of a balanced sample of this many examples, or two a class, which bounds a query's
# cost. The views and the gate use every example.
MAX_SUPPORT = 256
# The transformer shifts a view's weight by this multiple of an output. Saved weights depend on it.
SHIFT_SCALE = 0.2
# Before training, the views share this total weight equally. It is only a start, since training fits these weights.
START_WEIGHT = 2
# A cell has this many inputs for each view, and this many others. `embed_cells` lists them.
INPUTS_PER_VIEW = 4
OTHER_INPUTS = 4


@dataclass(frozen=True)
class SupportKV:
    """The examples' side of the transformer depends on no query, under a prefix-LM mask, so it is cached here."""

    keys_values: list[tuple[Tensor, Tensor]]  # for each layer, two of [classes, heads, examples, head width]
    log_weights: Tensor  # [classes, 1, 1, examples] added to the attention scores
    sizes: Tensor  # [classes, 2] the logarithms of the class's size and of the number of classes
    view_weights: Tensor  # [views] the gate's result for the task; not the layer `ReaderNetwork.view_weights`


class Layer(nn.Module):
    """A layer has attention within each class's column, and then an MLP that also sees the mean of the cell's row."""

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
        """Return the keys and the values of cells [classes, rows, width], each [classes, heads, rows, head width]."""
        keys, values = self.key_value(self.attention_norm(cells)).chunk(2, -1)
        return self._by_head(keys), self._by_head(values)

    def forward(self, cells: Tensor, keys: Tensor, values: Tensor, log_weights: Tensor) -> Tensor:
        """Update cells [classes, rows, width] from the examples in their column, and then from their own row."""
        queries = self._by_head(self.query(self.attention_norm(cells)))
        attended = scaled_dot_product_attention(queries, keys, values, log_weights.to(queries.dtype))
        cells = cells + self.output(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(cells)
        hidden = gelu(self.mlp_in(normed) + self.across_classes(normed.mean(0)))
        return cells + self.mlp_out(hidden)

    def _by_head(self, cells: Tensor) -> Tensor:
        return cells.unflatten(-1, (self.heads, -1)).transpose(1, 2)


class ReaderNetwork(nn.Module):
    """The network holds all the trained weights that weigh the views. `ViewCombiner` applies it.

    A part that is switched off keeps its weights, so that the same weights load under any switches.
    """

    def __init__(
        self, views: int, width: int, layers: int, heads: int, gate_width: int, uses_gate: bool, uses_prefix_lm: bool
    ) -> None:
        super().__init__()
        self.uses_gate = uses_gate
        self.uses_prefix_lm = uses_prefix_lm
        inputs = INPUTS_PER_VIEW * views + OTHER_INPUTS
        self.embed = nn.Sequential(nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, width))
        self.layers = nn.ModuleList(Layer(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        # Training fits the fixed weights first, and then teaches the gate and the transformer to adjust them.
        self.fixed_weights = nn.Buffer(torch.full((views,), START_WEIGHT / views))
        # Saved weights fix the next two names. `trust` is the gate.
        self.trust = ViewGate(views, gate_width) if gate_width else None
        # `view_weights` is the transformer's output layer, which adjusts the tensor `SupportKV.view_weights`. It gives
        # the log of an overall scale, and then a shift for each view. Untrained, it changes nothing.
        self.view_weights = nn.Linear(width, 1 + views)
        nn.init.zeros_(self.view_weights.weight)
        nn.init.zeros_(self.view_weights.bias)

    def encode_support(self, scores: Tensor, targets: Tensor, weights: Tensor) -> SupportKV:
        """Run the gate and the examples' side of the transformer, on leave-one-out scores [examples, classes, views].

        Every prefix of the examples must be class-balanced.
        """
        view_weights = self.fixed_weights
        if self.trust and self.uses_gate:
            view_weights = self.trust(view_weights, scores, targets, weights)

        classes = scores.shape[1]
        sample = slice(max(MAX_SUPPORT, 2 * classes))
        scores, targets, weights = scores[sample], targets[sample], weights[sample]
        members = one_hot(targets, classes).T.to(weights)  # [classes, examples]
        class_sizes = members @ weights
        sizes = torch.stack([class_sizes, torch.full_like(class_sizes, classes)], -1).clamp_max(LARGEST_SIZE).log1p()
        # In each column, the class's own examples together start with as much attention as all others together.
        within_class = weights / class_sizes[targets]
        of_class = torch.where(members > 0, 1, 1 / (classes - 1))
        log_weights = (within_class * of_class).log()[:, None, None]
        if not self.uses_prefix_lm:
            return SupportKV([], log_weights, sizes, view_weights)

        cells = self.embed_cells(scores, sizes, signs=2 * members - 1)
        keys_values: list[tuple[Tensor, Tensor]] = []
        for layer in self.layers:
            assert isinstance(layer, Layer)
            keys, values = layer.keys_values(cells)
            keys_values.append((keys, values))
            if len(keys_values) < len(self.layers):  # nothing reads the examples' cells after the last layer
                cells = layer(cells, keys, values, log_weights)
        return SupportKV(keys_values, log_weights, sizes, view_weights)

    def forward(self, support_kv: SupportKV, scores: Tensor) -> Tensor:
        """Return logits [queries, classes] from scores [queries, classes, views]."""
        return torch.einsum("qcv,qv->qc", scores, self.query_weights(support_kv, scores))

    def query_weights(self, support_kv: SupportKV, scores: Tensor) -> Tensor:
        """Return the weights [queries, views] for scores [queries, classes, views]. A query never sees another."""
        if not self.uses_prefix_lm:
            return support_kv.view_weights.expand(len(scores), -1)
        cells = self.embed_cells(scores, support_kv.sizes, signs=scores.new_zeros(scores.shape[1], len(scores)))
        for layer, (keys, values) in zip(self.layers, support_kv.keys_values, strict=True):
            cells = layer(cells, keys, values, support_kv.log_weights)
        return self.adjusted_weights(support_kv, cells)

    def embed_cells(self, scores: Tensor, sizes: Tensor, signs: Tensor) -> Tensor:
        """Turn scores [rows, classes, views] into cells [classes, rows, width].

        `signs` [classes, rows] is 1 at an example's own class, -1 at its other classes, and 0 for a query.
        """
        best, second = scores.topk(2, dim=1).values.split(1, dim=1)
        margins = scores - torch.where(scores < best, best, second)  # the lead over the strongest other class
        of_views = torch.cat([scores, margins], -1).transpose(0, 1).asinh()
        signs = signs[..., None]
        is_example = signs.abs()
        centred_sizes = sizes[:, None].expand(-1, len(scores), -1) - USUAL_LOG_SIZE
        return self.embed(torch.cat([of_views, of_views * signs, signs, is_example, centred_sizes], -1))

    def adjusted_weights(self, support_kv: SupportKV, cells: Tensor) -> Tensor:
        """Return weights [queries, views], which are the task's weights as each query's final cells adjust them."""
        outputs = self.view_weights(self.norm(cells).mean(0))  # [queries, 1 + views]
        log_scale = outputs[:, :1]
        shifts = outputs[:, 1:]
        return (support_kv.view_weights + SHIFT_SCALE * shifts) * log_scale.exp()

    @property
    def is_trained(self) -> bool:
        """Whether training has moved the weights that are in use from their start."""
        if self.uses_prefix_lm:
            return bool(self.view_weights.weight.any())
        return bool((self.fixed_weights != self.fixed_weights[0]).any())

    def masks_for(self, views: Tensor) -> dict[str, Tensor]:
        """Return, for each parameter that has entries of single views, a mask of the entries of the given views.

        `views` is a boolean mask [views]. Training updates only the masked entries, so that it can teach the network
        optional views, such as the encoder's, without changing its answers on tasks that lack them.
        """
        outputs = pad(views, (1, 0))  # the overall scale comes first
        return {
            "embed.0.weight": pad(views.repeat(INPUTS_PER_VIEW), (0, OTHER_INPUTS)),
            "trust.identities": views[:, None],
            "view_weights.weight": outputs[:, None],
            "view_weights.bias": outputs,
        }
