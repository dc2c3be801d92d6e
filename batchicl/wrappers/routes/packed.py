"""The packed route: cached keys and values under explicit positions and masks.

Rows behind different examples share a batch, all labels are scored in the query's own pass, and decoding runs
one token a step. It needs a model that takes position ids and a 4D mask.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import islice

import torch
from torch import Tensor

from batchicl.protocol import Output
from batchicl.utils.tensors import to_device
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.routes.hooks import HookedForward
from batchicl.wrappers.routes.keyvalues import PrefixKVBuffer, Store, Stretch, sharing_cache
from batchicl.wrappers.routes.packing import PackedBatch, PackedSequence
from batchicl.wrappers.routes.plan import Plan
from batchicl.wrappers.routes.route import Batches, batches_by_budget, batches_in_order
from batchicl.wrappers.routes.rules import sliding_window
from batchicl.wrappers.routes.segments import PREFIX_BUFFER_ROOM, Segments
from batchicl.wrappers.text.rows import TokenRow
from batchicl.wrappers.text.tokenizer import Tokens

# After a past this long, packing sequences into one batch row costs less than a copy of the past for each.
LONG_PAST = 192
MIN_ROWS_TO_PACK = 4
# Attention within a packed batch row is quadratic, so that row gets only a part of the token budget.
PACKED_BUDGET_SHARE = 1 / 3
# Gathering this many cached tokens is counted as running one.
CACHED_TOKENS_PER_TOKEN = 32
MAX_SAVED_TOKENS = 4_096


class PackedRoute:
    """Runs rows against shared cached keys and values, with explicit position ids and attention masks."""

    name = "packed"

    def __init__(self, backbone: Backbone, segmented: bool = False) -> None:
        self.backbone = backbone
        self.segmented = segmented
        self._spans: dict[tuple[Tokens, Tokens], Stretch] = {}  # by (the tokens before the span, the span's tokens)
        self._prefix_buffer: PrefixKVBuffer | None = None

    def encode(self, rows: Sequence[TokenRow]) -> None:
        self._encode([((), row.head) for row in rows])
        self._encode([(row.head, row.block) for row in rows])

    def reusing(self, rows: Sequence[TokenRow]) -> "PackedRoute":
        route = PackedRoute(self.backbone, self.segmented)
        route._spans = {key: self._spans[key] for row in rows for key in _keys(row) if key in self._spans}
        return route

    def as_tensors(self, rows: Sequence[TokenRow]) -> dict[str, Tensor]:
        """These rows' KV caches as tensors to save, or nothing if they would make the save very large."""
        keys = sorted({key for row in rows for key in _keys(row) if key in self._spans})
        if not 0 < sum(len(cached) for _, cached in keys) <= MAX_SAVED_TOKENS:
            return {}
        spans = [self._spans[key] for key in keys]
        tensors = {
            f"cache.{layer}.{part}": torch.cat(
                [s.store.layers[layer][part][s.slots.start : s.slots.stop] for s in spans]
            )
            for layer in spans[0].store.layers
            for part in (0, 1)
        }
        tokens = torch.tensor([token for before, cached in keys for token in before + cached])
        return tensors | {"cache.tokens": tokens, "cache.lengths": torch.tensor([list(map(len, key)) for key in keys])}

    def take_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        if "cache.tokens" not in tensors:
            return
        layers = [int(name.split(".")[1]) for name in tensors if name.startswith("cache.") and name.endswith(".0")]
        lengths = tensors["cache.lengths"].tolist()
        tokens = iter(tensors["cache.tokens"].tolist())
        start = 0
        pairs = {}
        for layer in sorted(layers):
            device = self.backbone.block_device(layer)  # accelerate moves a block's inputs, but not its cache
            pairs[layer] = tensors[f"cache.{layer}.0"].to(device), tensors[f"cache.{layer}.1"].to(device)
        store = Store(pairs, sum(length for _, length in lengths))
        for before, length in lengths:
            key = tuple(islice(tokens, before)), tuple(islice(tokens, length))
            self._spans[key] = Stretch(store, range(start, start + length), before).detached_from_batch()
            start += length

    def run(self, rows: Sequence[TokenRow], plan: Plan) -> Batches:
        self.encode(rows)
        resumed = _can_resume(rows, plan)
        sequences = [self._sequence(row, resumed) for row in rows]
        groups = defaultdict(list)
        for index, row in enumerate(rows):
            groups[row.prefix].append(index)
        if self._in_segments(sequences, plan):
            by_prefix = [index for group in groups.values() for index in group]
            yield from self.run_sequences(rows, sequences, by_prefix, plan)
        elif not resumed and min(map(len, groups)) >= LONG_PAST and len(rows) >= MIN_ROWS_TO_PACK * len(groups):
            for indices in groups.values():
                yield from self.run_sequences(rows, sequences, indices, plan, together=True)
        else:
            yield from self.run_sequences(rows, sequences, range(len(rows)), plan, resumed=resumed)

    def run_sequences(
        self,
        rows: Sequence[TokenRow],
        sequences: Sequence[PackedSequence],
        indices: Sequence[int],
        plan: Plan,
        together: bool = False,
        resumed: bool = False,
    ) -> Batches:
        unpadded = self._in_segments(sequences, plan)

        def cost(index: int) -> int:
            gathered = 0 if together or unpadded else sequences[index].position // CACHED_TOKENS_PER_TOKEN
            return len(sequences[index].tokens) + len(plan.label_tokens) + gathered

        budget = int(self.backbone.batch_tokens * (PACKED_BUDGET_SHARE if together and not unpadded else 1))
        for batch in (batches_in_order if together or unpadded else batches_by_budget)(indices, cost, budget):
            rows_in_batch = [rows[i] for i in batch]
            sequences_in_batch = [sequences[i] for i in batch]
            decoding = any(row.decode_state for row in rows_in_batch)
            output, spans = self._forward(sequences_in_batch, plan, rows_in_batch, decoding, together, resumed)
            if decoding:
                _update_decode_states(rows_in_batch, plan, sequences_in_batch, spans, output, resumed)
            yield batch, output

    def spans(self, row: TokenRow) -> list[Stretch]:
        """The cached head and block of a row that has been encoded, less any that is empty."""
        return [self._spans[key] for key in _keys(row)]

    def _in_segments(self, sequences: Sequence[PackedSequence], plan: Plan) -> bool:
        """Whether to attend in segments. GPUs prefer one large kernel, and a segment's mask has no sliding window."""
        if not self.segmented or self.backbone.device.type != "cpu":
            return False
        if all(len(sequence.tokens) == 1 for sequence in sequences):  # as in decoding, which has no padding to save
            return False
        window = sliding_window(self.backbone.config)
        return window is None or all(s.position + len(s.tokens) + len(plan.label_tokens) <= window for s in sequences)

    def _prefix_buffer_for(self, sequences: Sequence[PackedSequence]) -> PrefixKVBuffer | None:
        """The prefix buffer, if all sequences have the same long past. Only the latest buffer is kept."""
        past = sequences[0].past
        buffer = self._prefix_buffer
        if torch.is_grad_enabled() or sum(len(span.slots) for span in past) < LONG_PAST:
            return None
        if any(sequence.past != past for sequence in sequences):
            return None
        if buffer is None or buffer.spans != past:
            buffer = self._prefix_buffer = PrefixKVBuffer(past, PREFIX_BUFFER_ROOM)
        return buffer

    def _sequence(self, row: TokenRow, resumed: bool) -> PackedSequence:
        if resumed and row.decode_state:
            return PackedSequence(row.decode_state.spans, row.tokens[-1:], len(row) - 1)
        return PackedSequence(self.spans(row), row.tokens, len(row) - len(row.tokens))

    def _encode(self, keys: Sequence[tuple[Tokens, Tokens]]) -> None:
        keys = [key for key in dict.fromkeys(keys) if key[1] and key not in self._spans]
        sequences = [
            PackedSequence([self._spans[(), head]] if head else [], tokens, len(head)) for head, tokens in keys
        ]
        for batch in batches_by_budget(range(len(keys)), lambda i: len(keys[i][1]), self.backbone.batch_tokens):
            _, spans = self._forward([sequences[index] for index in batch], Plan(), (), keep=True)
            self._spans.update({keys[i]: span.detached_from_batch() for i, span in zip(batch, spans, strict=True)})

    def _forward(
        self,
        sequences: Sequence[PackedSequence],
        plan: Plan,
        rows: Sequence[TokenRow],
        keep: bool,
        together: bool = False,
        resumed: bool = False,
    ) -> tuple[Output, list[Stretch]]:
        """Run one batch. Return its output and the sequences' keys and values, which are filled in only if `keep`."""
        unpadded = self._in_segments(sequences, plan)
        segments = (
            Segments(self.backbone, sequences, plan.labels, self._prefix_buffer_for(sequences)) if unpadded else None
        )
        batch = segments or PackedBatch(self.backbone, sequences, plan.labels, together)
        store = Store({}, batch.input_ids.numel())
        with segments or nullcontext():
            output = HookedForward(self.backbone, plan, batch.input_ids, batch.ends, rows, resumed).run(
                attention_mask=batch.attention_mask(),
                position_ids=to_device(batch.positions, self.backbone.device),
                cache=sharing_cache(self.backbone.base.config, batch.past, store if keep else None),
            )
        ended = zip(sequences, batch.ends, strict=True)
        return output, [Stretch(store, range(end - len(s.tokens), end), s.position) for s, end in ended]


def _keys(row: TokenRow) -> list[tuple[Tokens, Tokens]]:
    return [key for key in (((), row.head), (row.head, row.block)) if key[1]]


def _can_resume(rows: Sequence[TokenRow], plan: Plan) -> bool:
    """Whether the last step of decoding ran all but the newest token, under the values that are written now."""
    states = [row.decode_state for row in rows if row.decode_state and row.decode_state.length == len(row) - 1]
    if len(states) < len(rows) or not all(state.spans for state in states):
        return False
    if plan.write is None:
        return True
    before = torch.stack([state.written for state in states if state.written is not None])
    now = plan.write.values[[row.query for row in rows], :, : plan.write.last_tokens + plan.generated - 1]
    return now.shape == before.shape and torch.allclose(now, before, atol=1e-5)


def _update_decode_states(
    rows: Sequence[TokenRow],
    plan: Plan,
    sequences: Sequence[PackedSequence],
    spans: Sequence[Stretch],
    output: Output,
    resumed: bool,
) -> None:
    """Record this step in the rows' decode states, and prepend the latents of earlier steps to the output's."""
    if resumed and output.latents.ndim == 4:
        earlier = [
            row.decode_state.latents for row in rows if row.decode_state and row.decode_state.latents is not None
        ]
        before = torch.stack(earlier)
        end = before.shape[2] - bool(plan.read and plan.read.pooled)  # the pooled entry stays last
        output.latents = torch.cat([before[:, :, :end], output.latents, before[:, :, end:]], 2)
    for row, sequence, span, latents in zip(rows, sequences, spans, output.latents, strict=True):
        if state := row.decode_state:
            state.length = len(row)
            state.spans = [*sequence.past, span]
            state.latents = latents
            state.written = plan.write.values[row.query] if plan.write else None
