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
from batchicl.utils.devices import placed
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.routes.attention import AttentionOverride
from batchicl.wrappers.routes.hooks import HookedForward
from batchicl.wrappers.routes.keyvalues import PrefixKVBuffer, Span, Store, sharing_cache
from batchicl.wrappers.routes.packing import PackedBatch, PackedSequence
from batchicl.wrappers.routes.plan import Plan
from batchicl.wrappers.routes.route import Batches, batches_by_budget, batches_in_order
from batchicl.wrappers.routes.rules import sliding_window
from batchicl.wrappers.routes.segments import SHELF_ROOM, Segments
from batchicl.wrappers.routes.static_cache import StaticKVCache, Step
from batchicl.wrappers.text.rows import TokenRow
from batchicl.wrappers.text.tokenizer import Tokens

# Behind a past this long, attending across one shared lane costs less than a copy of the past for every lane.
LONG_PAST = 192
MIN_ROWS_IN_SHARED_LANE = 4
# Attention within a shared lane is quadratic, so that lane gets only a part of the token budget.
SHARED_LANE_SHARE = 1 / 3
# Gathering this many cached tokens is counted as running one.
CACHED_TOKENS_PER_TOKEN = 32
MAX_SAVED_TOKENS = 4_096


class PackedRoute:
    name = "packed"

    def __init__(self, backbone: Backbone, segmented: bool = False) -> None:
        self.backbone, self.segmented = backbone, segmented
        self._spans: dict[tuple[Tokens, Tokens], Span] = {}  # by (the tokens before, its own tokens)
        self._shelf: PrefixKVBuffer | None = None

    def encode(self, rows: Sequence[TokenRow]) -> None:
        self._encode([((), row.head) for row in rows])
        self._encode([(row.head, row.block) for row in rows])

    def reusing(self, rows: Sequence[TokenRow]) -> "PackedRoute":
        route = PackedRoute(self.backbone, self.segmented)
        route._spans = {key: self._spans[key] for row in rows for key in _keys(row) if key in self._spans}
        return route

    def as_tensors(self, rows: Sequence[TokenRow]) -> dict[str, Tensor]:
        """These rows' caches, unless they would make a save very large."""
        keys = sorted({key for row in rows for key in _keys(row) if key in self._spans})
        if not 0 < sum(len(own) for _, own in keys) <= MAX_SAVED_TOKENS:
            return {}
        spans = [self._spans[key] for key in keys]
        tensors = {
            f"cache.{layer}.{part}": torch.cat(
                [s.store.layers[layer][part][s.slots.start : s.slots.stop] for s in spans]
            )
            for layer in spans[0].store.layers
            for part in (0, 1)
        }
        tokens = torch.tensor([token for before, own in keys for token in before + own])
        return tensors | {"cache.tokens": tokens, "cache.lengths": torch.tensor([list(map(len, key)) for key in keys])}

    def take_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        if "cache.tokens" not in tensors:
            return
        layers = [int(name.split(".")[1]) for name in tensors if name.startswith("cache.") and name.endswith(".0")]
        parts = {name: tensor.to(self.backbone.device) for name, tensor in tensors.items() if name.startswith("cache.")}
        lengths, tokens, start = tensors["cache.lengths"].tolist(), iter(tensors["cache.tokens"].tolist()), 0
        pairs = {layer: (parts[f"cache.{layer}.0"], parts[f"cache.{layer}.1"]) for layer in sorted(layers)}
        store = Store(pairs, sum(own for _, own in lengths))
        for before, own in lengths:
            key = tuple(islice(tokens, before)), tuple(islice(tokens, own))
            self._spans[key], start = Span(store, range(start, start + own), before).detached_from_batch(), start + own

    def run(self, rows: Sequence[TokenRow], plan: Plan) -> Batches:
        self.encode(rows)
        resumed = _can_resume(rows, plan)
        if resumed and self._suits_tape(rows, plan):
            yield self._step(rows, plan)
            return
        pieces = [self._piece(row, resumed) for row in rows]
        groups = defaultdict(list)
        for index, row in enumerate(rows):
            groups[row.prefix].append(index)
        if self._in_segments(pieces, plan):
            yield from self.run_pieces(rows, pieces, [index for group in groups.values() for index in group], plan)
        elif not resumed and min(map(len, groups)) >= LONG_PAST and len(rows) >= MIN_ROWS_IN_SHARED_LANE * len(groups):
            for indices in groups.values():
                yield from self.run_pieces(rows, pieces, indices, plan, together=True)
        else:
            yield from self.run_pieces(rows, pieces, range(len(rows)), plan, resumed=resumed)

    def run_pieces(
        self,
        rows: Sequence[TokenRow],
        pieces: Sequence[PackedSequence],
        indices: Sequence[int],
        plan: Plan,
        together: bool = False,
        resumed: bool = False,
    ) -> Batches:
        unpadded = self._in_segments(pieces, plan)

        def cost(index: int) -> int:
            gathered = 0 if together or unpadded else pieces[index].position // CACHED_TOKENS_PER_TOKEN
            return len(pieces[index].tokens) + len(plan.label_tokens) + gathered

        budget = int(self.backbone.batch_tokens * (SHARED_LANE_SHARE if together and not unpadded else 1))
        for batch in (batches_in_order if together or unpadded else batches_by_budget)(indices, cost, budget):
            batch_rows, batch_pieces = [rows[i] for i in batch], [pieces[i] for i in batch]
            decoding = any(row.decode_state for row in batch_rows)
            output, spans = self._forward(batch_pieces, plan, batch_rows, decoding, together, resumed)
            if decoding:
                _extend_trails(batch_rows, plan, batch_pieces, spans, output, resumed)
            yield batch, output

    def spans(self, row: TokenRow) -> list[Span]:
        """The cached head and block of a row that has been encoded, less any that is empty."""
        return [self._spans[key] for key in _keys(row)]

    def _in_segments(self, pieces: Sequence[PackedSequence], plan: Plan) -> bool:
        """A GPU prefers one large kernel to many small ones, and a segment's mask knows no sliding window."""
        if not self.segmented or self.backbone.device.type != "cpu":
            return False
        if all(len(piece.tokens) == 1 for piece in pieces):  # as in decoding, where there is no padding to save
            return False
        window = sliding_window(self.backbone.config)
        return window is None or all(p.position + len(p.tokens) + len(plan.label_tokens) <= window for p in pieces)

    def _shelf_for(self, pieces: Sequence[PackedSequence]) -> PrefixKVBuffer | None:
        """If they all have the same long past. Only the latest such past is kept."""
        past, shelf = pieces[0].past, self._shelf
        if torch.is_grad_enabled() or sum(len(span.slots) for span in past) < LONG_PAST:
            return None
        if any(piece.past != past for piece in pieces):
            return None
        if shelf is None or shelf.spans != past:
            shelf = self._shelf = PrefixKVBuffer(past, SHELF_ROOM)
        return shelf

    def _suits_tape(self, rows: Sequence[TokenRow], plan: Plan) -> bool:
        """Not where rows share cached examples, of which each would get a copy."""
        backbone, window = self.backbone, sliding_window(self.backbone.config)
        own_attention = (
            self.segmented and backbone.device.type == "cpu" and (window or backbone.window) >= backbone.window
        )
        return own_attention and plan.next_token and not plan.taps and not any(row.block for row in rows)

    def _step(self, rows: Sequence[TokenRow], plan: Plan) -> tuple[list[int], Output]:
        decode_states = [row.decode_state for row in rows if row.decode_state]
        tape = decode_states[0].tape or StaticKVCache(decode_states)
        order = tape.lanes_of(decode_states)
        with Step(tape, [rows[index] for index in order], self.backbone.dtype) as step:
            output = self._pass(step, plan, (), None, resumed=True)
        for decode_state in decode_states:
            decode_state.length += 1
        return order, output

    def _piece(self, row: TokenRow, resumed: bool) -> PackedSequence:
        if resumed and row.decode_state:
            return PackedSequence(row.decode_state.spans, row.tokens[-1:], len(row) - 1)
        return PackedSequence(self.spans(row), row.tokens, len(row) - len(row.tokens))

    def _encode(self, keys: Sequence[tuple[Tokens, Tokens]]) -> None:
        keys = [key for key in dict.fromkeys(keys) if key[1] and key not in self._spans]
        pieces = [PackedSequence([self._spans[(), head]] if head else [], tokens, len(head)) for head, tokens in keys]
        for batch in batches_by_budget(range(len(keys)), lambda i: len(keys[i][1]), self.backbone.batch_tokens):
            _, spans = self._forward([pieces[index] for index in batch], Plan(), (), keep=True)
            self._spans.update({keys[i]: span.detached_from_batch() for i, span in zip(batch, spans, strict=True)})

    def _forward(
        self,
        pieces: Sequence[PackedSequence],
        plan: Plan,
        rows: Sequence[TokenRow],
        keep: bool,
        together: bool = False,
        resumed: bool = False,
    ) -> tuple[Output, list[Span]]:
        """The results, and the pieces' own keys and values, which are filled in only if `keep`."""
        unpadded = self._in_segments(pieces, plan)
        segments = Segments(self.backbone, pieces, plan.labels, self._shelf_for(pieces)) if unpadded else None
        lanes = segments or PackedBatch(self.backbone, pieces, plan.labels, together)
        store = Store({}, lanes.input_ids.numel())
        with segments or nullcontext():
            output = self._pass(lanes, plan, rows, store if keep else None, resumed)
        ended = zip(pieces, lanes.ends, strict=True)
        return output, [Span(store, range(end - len(piece.tokens), end), piece.position) for piece, end in ended]

    def _pass(
        self,
        lanes: PackedBatch | AttentionOverride,
        plan: Plan,
        rows: Sequence[TokenRow],
        kept: Store | None,
        resumed: bool,
    ) -> Output:
        return HookedForward(self.backbone, plan, lanes.input_ids, lanes.ends, rows, resumed).run(
            attention_mask=lanes.attention_mask(),
            position_ids=placed(lanes.positions, self.backbone.device),
            cache=sharing_cache(self.backbone.base.config, lanes.past, kept),
        )


def _keys(row: TokenRow) -> list[tuple[Tokens, Tokens]]:
    return [key for key in (((), row.head), (row.head, row.block)) if key[1]]


def _can_resume(rows: Sequence[TokenRow], plan: Plan) -> bool:
    """Whether the last step of decoding ran all but the newest token, under the values that are written now."""
    decode_states = [row.decode_state for row in rows if row.decode_state and row.decode_state.length == len(row) - 1]
    decode_states = [
        decode_state
        for decode_state in decode_states
        if (decode_state.spans or decode_state.tape) and decode_state.tape is decode_states[0].tape
    ]
    if len(decode_states) < len(rows):
        return False
    if plan.write is None:
        return True
    before = torch.stack([decode_state.written for decode_state in decode_states if decode_state.written is not None])
    now = plan.write.values[[row.query for row in rows], :, : plan.write.last_tokens + plan.generated - 1]
    return now.shape == before.shape and torch.allclose(now, before, atol=1e-5)


def _extend_trails(
    rows: Sequence[TokenRow],
    plan: Plan,
    pieces: Sequence[PackedSequence],
    spans: Sequence[Span],
    output: Output,
    resumed: bool,
) -> None:
    """Remember this step, and put the latents of earlier steps before its own."""
    if resumed and output.latents.ndim == 4:
        earlier = [
            row.decode_state.latents for row in rows if row.decode_state and row.decode_state.latents is not None
        ]
        before = torch.stack(earlier)
        end = before.shape[2] - bool(plan.read and plan.read.pooled)  # the pooled entry stays last
        output.latents = torch.cat([before[:, :, :end], output.latents, before[:, :, end:]], 2)
    for row, piece, span, latents in zip(rows, pieces, spans, output.latents, strict=True):
        if row.decode_state:
            row.decode_state.length, row.decode_state.spans, row.decode_state.latents = (
                len(row),
                [*piece.past, span],
                latents,
            )
            row.decode_state.tape = None
            row.decode_state.written = plan.write.values[row.query] if plan.write else None
