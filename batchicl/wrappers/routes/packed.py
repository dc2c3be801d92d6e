"""The packed route: cached keys and values under explicit positions and masks.

Rows behind different examples share a batch, all labels are scored in the query's own pass, and decoding runs
one token a step. It needs a model that takes position ids and a 4D mask.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import islice

import torch
from torch import Tensor

from batchicl.protocol import Output
from batchicl.utils.tensors import to_device
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.routes.hooks import HookedForward
from batchicl.wrappers.routes.keyvalues import KEYS, VALUES, PrefixKVBuffer, Store, Stretch, sharing_cache
from batchicl.wrappers.routes.packing import PackedBatch, PackedSequence
from batchicl.wrappers.routes.plan import Plan
from batchicl.wrappers.routes.route import Batches, batches_by_budget, batches_in_order, group_by_prefix
from batchicl.wrappers.routes.rules import sliding_window
from batchicl.wrappers.routes.segments import PREFIX_BUFFER_ROOM, Segments
from batchicl.wrappers.text.rows import TokenRow
from batchicl.wrappers.text.tokenizer import Tokens

# The limits below are rough choices, not tuned.
# After a past of this many tokens, packing sequences into one batch row costs less than a copy of the past for each.
LONG_PAST = 192
# Packing takes a pass for each prefix, so it pays only if a prefix has this many rows on average.
MIN_ROWS_TO_PACK = 4
# Attention within a packed batch row is quadratic, so that row gets only this part of the token budget.
PACKED_BUDGET_SHARE = 1 / 3
# Gathering this many cached tokens is counted as running one.
CACHED_TOKENS_PER_TOKEN = 32
# A save holds keys and values only up to this many tokens, since more would make it very large.
MAX_SAVED_TOKENS = 4_096
# Decoding resumes from its cache only if the values written at earlier tokens have moved by no more than rounding.
WRITTEN_TOLERANCE = 1e-5

# A cached span is known by the tokens before it and by its own tokens.
_SpanKey = tuple[Tokens, Tokens]


class PackedRoute:
    """This route runs rows against shared cached keys and values, with explicit position ids and attention masks."""

    name = "packed"

    def __init__(self, backbone: Backbone, segmented: bool = False) -> None:
        self.backbone = backbone
        self.segmented = segmented
        self._spans: dict[_SpanKey, Stretch] = {}
        self._prefix_buffer: PrefixKVBuffer | None = None

    def encode(self, rows: Sequence[TokenRow]) -> None:
        self._encode([((), row.head) for row in rows])
        self._encode([(row.head, row.block) for row in rows])

    def reusing(self, rows: Sequence[TokenRow]) -> "PackedRoute":
        route = PackedRoute(self.backbone, self.segmented)
        route._spans = {key: self._spans[key] for row in rows for key in _keys(row) if key in self._spans}
        return route

    def as_tensors(self, rows: Sequence[TokenRow]) -> dict[str, Tensor]:
        """Return these rows' cached keys and values as tensors to save, or none if a save would be very large."""
        keys = sorted({key for row in rows for key in _keys(row) if key in self._spans})
        if not 0 < sum(len(cached) for _, cached in keys) <= MAX_SAVED_TOKENS:
            return {}
        spans = [self._spans[key] for key in keys]
        tensors = {}
        for layer in spans[0].store.layers:
            for part in (KEYS, VALUES):
                tensors[f"cache.{layer}.{part}"] = torch.cat([span.states(layer, part) for span in spans])
        tensors["cache.tokens"] = torch.tensor([token for before, cached in keys for token in before + cached])
        tensors["cache.lengths"] = torch.tensor([[len(before), len(cached)] for before, cached in keys])
        return tensors

    def take_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Fill the cache from what `as_tensors` returned. Tensors with other names are ignored."""
        if "cache.tokens" not in tensors:
            return
        key_names = [name for name in tensors if name.startswith("cache.") and name.endswith(f".{KEYS}")]
        layers = {}
        for layer in sorted(int(name.split(".")[1]) for name in key_names):
            device = self.backbone.block_device(layer)  # accelerate moves a block's inputs, but not its cache
            layers[layer] = tensors[f"cache.{layer}.{KEYS}"].to(device), tensors[f"cache.{layer}.{VALUES}"].to(device)
        lengths = tensors["cache.lengths"].tolist()
        store = Store(layers, sum(length for _, length in lengths))

        tokens = iter(tensors["cache.tokens"].tolist())
        start = 0
        for length_before, length in lengths:
            key = tuple(islice(tokens, length_before)), tuple(islice(tokens, length))
            self._spans[key] = Stretch(store, range(start, start + length), length_before).detached_from_batch()
            start += length

    def run(self, rows: Sequence[TokenRow], plan: Plan) -> Batches:
        self.encode(rows)
        resumed = _can_resume(rows, plan)
        sequences = [self._sequence(row, resumed) for row in rows]
        groups = group_by_prefix(rows)
        if self._in_segments(sequences, plan):
            by_prefix = [index for group in groups.values() for index in group]
            yield from self.run_sequences(rows, sequences, by_prefix, plan)
        elif not resumed and _is_worth_packing(groups):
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
        """Run the rows at `indices` in batches, each as its entry in `sequences`.

        If `together`, the sequences have the same past, and a batch packs them into one batch row. If `resumed`, each
        sequence is only the newest token of a row that is being decoded.
        """
        unpadded = self._in_segments(sequences, plan)

        def cost(index: int) -> int:
            gathered = 0 if together or unpadded else sequences[index].position // CACHED_TOKENS_PER_TOKEN
            return len(sequences[index].tokens) + len(plan.label_tokens) + gathered

        budget = self.backbone.batch_tokens
        if together and not unpadded:
            budget = int(budget * PACKED_BUDGET_SHARE)
        make_batches = batches_in_order if together or unpadded else batches_by_budget
        for batch in make_batches(indices, cost, budget):
            rows_in_batch = [rows[i] for i in batch]
            sequences_in_batch = [sequences[i] for i in batch]
            decoding = any(row.decode_state for row in rows_in_batch)
            output, spans = self._forward(sequences_in_batch, plan, rows_in_batch, decoding, together, resumed)
            if decoding:
                _update_decode_states(rows_in_batch, plan, sequences_in_batch, spans, output, resumed)
            yield batch, output

    def spans(self, row: TokenRow) -> list[Stretch]:
        """Return the cached head and block of a row that has been encoded, leaving out any that is empty."""
        return [self._spans[key] for key in _keys(row)]

    def _in_segments(self, sequences: Sequence[PackedSequence], plan: Plan) -> bool:
        """Return whether to attend in segments. GPUs prefer one large kernel, and segments have no sliding window."""
        if not self.segmented or self.backbone.device.type != "cpu":
            return False
        if all(len(sequence.tokens) == 1 for sequence in sequences):  # as in decoding, which has no padding to save
            return False
        window = sliding_window(self.backbone.config)
        if window is None:
            return True
        longest = max(sequence.position + len(sequence.tokens) for sequence in sequences)
        return longest + len(plan.label_tokens) <= window

    def _prefix_buffer_for(self, sequences: Sequence[PackedSequence]) -> PrefixKVBuffer | None:
        """Return a prefix buffer if all sequences have the same long past. Only the latest buffer is kept."""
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
        """Return the tokens of a row that are not cached yet, with the past that they attend to."""
        if resumed and row.decode_state:
            return PackedSequence(row.decode_state.spans, row.tokens[-1:], len(row) - 1)
        return PackedSequence(self.spans(row), row.tokens, len(row) - len(row.tokens))

    def _encode(self, keys: Sequence[_SpanKey]) -> None:
        """Compute and cache the spans that are missing. The tokens before each span must be cached already."""
        missing = [
            (head, tokens) for head, tokens in dict.fromkeys(keys) if tokens and (head, tokens) not in self._spans
        ]
        sequences = []
        for head, tokens in missing:
            past = [self._spans[(), head]] if head else []
            sequences.append(PackedSequence(past, tokens, len(head)))
        lengths = [len(sequence.tokens) for sequence in sequences]
        for batch in batches_by_budget(range(len(missing)), lengths.__getitem__, self.backbone.batch_tokens):
            _, spans = self._forward([sequences[index] for index in batch], Plan(), (), keep=True)
            self._spans.update({missing[i]: span.detached_from_batch() for i, span in zip(batch, spans, strict=True)})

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
        segments = None
        if self._in_segments(sequences, plan):
            segments = Segments(self.backbone, sequences, plan.labels, self._prefix_buffer_for(sequences))
        batch = segments or PackedBatch(self.backbone, sequences, plan.labels, together)
        store = Store({}, batch.input_ids.numel())
        with segments or nullcontext():
            output = HookedForward(self.backbone, plan, batch.input_ids, batch.ends, rows, resumed).run(
                attention_mask=batch.attention_mask(),
                position_ids=to_device(batch.positions, self.backbone.device),
                cache=sharing_cache(self.backbone.base.config, batch.past, store if keep else None),
            )
        spans = [
            Stretch(store, range(end - len(sequence.tokens), end), sequence.position)
            for sequence, end in zip(sequences, batch.ends, strict=True)
        ]
        return output, spans


def _keys(row: TokenRow) -> list[_SpanKey]:
    """Return the cache's keys for the row's head and block, leaving out any that is empty."""
    return [(before, tokens) for before, tokens in (((), row.head), (row.head, row.block)) if tokens]


def _is_worth_packing(groups: Mapping[Tokens, list[int]]) -> bool:
    """Return whether the prefixes are long enough, and have enough rows each, for a packed batch row to pay."""
    rows = sum(map(len, groups.values()))
    return min(map(len, groups)) >= LONG_PAST and rows >= MIN_ROWS_TO_PACK * len(groups)


def _can_resume(rows: Sequence[TokenRow], plan: Plan) -> bool:
    """Return whether the last step of decoding ran all but the newest token, under the values written now."""
    states = [row.decode_state for row in rows if row.decode_state and row.decode_state.length == len(row) - 1]
    if len(states) < len(rows) or not all(state.spans for state in states):
        return False
    if plan.write is None:
        return True
    before = torch.stack([state.written for state in states if state.written is not None])
    now = plan.write.values[[row.query for row in rows], :, : plan.write.last_tokens + plan.generated - 1]
    return now.shape == before.shape and torch.allclose(now, before, atol=WRITTEN_TOLERANCE)


def _update_decode_states(
    rows: Sequence[TokenRow],
    plan: Plan,
    sequences: Sequence[PackedSequence],
    spans: Sequence[Stretch],
    output: Output,
    resumed: bool,
) -> None:
    """Record this step in the rows' decode states, and prepend the latents of earlier steps to the output's."""
    if resumed and output.latents.ndim == 4:  # [rows, layers, tokens, hidden], so the plan reads latents
        states = [row.decode_state for row in rows if row.decode_state]
        earlier = torch.stack([state.latents for state in states if state.latents is not None])
        end = earlier.shape[2]
        if plan.read and plan.read.pooled:
            end -= 1  # the pooled entry stays last
        output.latents = torch.cat([earlier[:, :, :end], output.latents, earlier[:, :, end:]], 2)

    for row, sequence, span, latents in zip(rows, sequences, spans, output.latents, strict=True):
        if state := row.decode_state:
            state.length = len(row)
            state.spans = [*sequence.past, span]
            state.latents = latents
            state.written = plan.write.values[row.query] if plan.write else None
