"""The `LM` protocol: a model bound to one task and its examples."""

import copy
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import cached_property
from typing import Any, Self, get_args

import torch
from torch import Tensor

from batchicl.protocol import Context, Output, Query, Read, Score, Write
from batchicl.utils.feature_cache import FeatureCache, Row
from batchicl.utils.hashing import digest_of
from batchicl.utils.progress import progress_bar
from batchicl.utils.tensors import to_device
from batchicl.wrappers import saved_features
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.model import identity
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.routes.packed import PackedRoute
from batchicl.wrappers.routes.parallel import run_parallel
from batchicl.wrappers.routes.plan import Plan
from batchicl.wrappers.routes.route import Batches, PlainRoute, Route, batches_by_budget
from batchicl.wrappers.routes.rules import rope_switch
from batchicl.wrappers.text.labels import CueScores, LabelTrie
from batchicl.wrappers.text.prompter import Prompter, Shots
from batchicl.wrappers.text.rows import DecodeState, TokenRow

_LEAD = "Text:"


class TaskLM:
    """The one implementation of `protocol.LM`."""

    def __init__(self, engine: Engine, prompter: Prompter) -> None:
        self.engine = engine
        self.prompter = prompter
        self._placement = _placement(engine.backbone)
        self.cache: FeatureCache | None = None
        """The cache that `cached` uses. There is one during a fit, and in the copies that `with_cache` makes."""
        self.fit_cache = FeatureCache()
        """The features that the fit read, which later fits and queries take over."""
        self._saved_keys: set[str] = set()  # those of `fit_cache` that a save may hold
        self._is_fitting = False
        self._made_with = ""
        self._encoded: list[TokenRow] = []  # during `fit`
        answers = prompter.answers
        self._labels = LabelTrie(answers.labels) if answers.labels else None
        self._cue_scores = CueScores(answers.unterminated) if answers.labels else None

    @property
    def depth(self) -> int:
        return len(self.engine.backbone.blocks)

    @property
    def device(self) -> torch.device:
        self._check_unmoved()
        return self.engine.backbone.device

    @property
    def progress(self) -> bool:
        return self.engine.progress

    @cached_property
    def route(self) -> Route:
        return self.engine.new_route()

    @contextmanager
    def fitting_after(self, earlier: "TaskLM | Mapping[str, Tensor] | None") -> Iterator[None]:
        """For `fit`, which takes what it can from an earlier one or from a save. All of it is keyed by content."""
        rows: Mapping[str, Row] = {}
        self._made_with = self._weights_now()
        if isinstance(earlier, TaskLM) and earlier._made_with == self._made_with:
            # Caches of examples that have gone are dropped when this fit has shown which ones it needs.
            rows = earlier.fit_cache.rows
            self.route = earlier.route.reusing(earlier._encoded)
        elif isinstance(earlier, Mapping) and earlier:
            rows = saved_features.from_tensors(earlier, self.device)
            if isinstance(self.route, PackedRoute):
                self.route.take_tensors(earlier)
        self.cache = self.fit_cache = FeatureCache(rows, (self.engine, self._made_with))
        self._is_fitting = True
        try:
            yield
            if earlier is not None:
                self.route = self.route.reusing([self.prompter.shared(()), *self._encoded])
        finally:
            self.fit_cache.earlier = {}
            self.cache = None
            self._is_fitting = False

    def with_cache(self, cache: FeatureCache | None = None) -> Self:
        other = copy.copy(self)
        other.route = self.route  # which is made on first use, and must be shared, since it holds the examples' keys
        other.cache = cache or self.cache or FeatureCache()
        other.cache.bind((self.engine, self._made_with))
        other._is_fitting = False  # so no save gets what the copy reads
        return other

    def has_changed(self) -> bool:
        """Whether the LM has moved, or got other weights, since `fit`."""
        return self._weights_now() != self._made_with

    def as_tensors(self) -> dict[str, Tensor]:
        """What `fitting_after` takes from a save. It is void if the LM has moved or changed since."""
        if self.has_changed():
            return {}
        caches = self.route.as_tensors(self._encoded) if isinstance(self.route, PackedRoute) else {}
        return saved_features.as_tensors({key: self.fit_cache.rows[key] for key in self._saved_keys}) | caches

    def cached(
        self, keys: Sequence[Any], compute: Callable[[list[int]], Sequence[Tensor]], bare: bool = False
    ) -> Sequence[Tensor]:
        if self.cache is None or torch.is_grad_enabled():
            return compute(list(range(len(keys))))
        digests = [digest_of(bare or self.prompter.frame, key) for key in keys]
        if self._is_fitting:
            self._saved_keys.update(digests)
        rows = self.cache.look_up(digests, lambda missing: list(zip(*compute(missing), strict=True)))
        return [torch.stack(part) for part in zip(*rows, strict=True)]

    def example_key(self, example: int) -> Any:
        return self.prompter.shots[example]

    @property
    def window(self) -> int:
        return self.prompter.window

    def latents_at(self, texts: Sequence[str], places: Sequence[Sequence[int]], layers: tuple[int, ...]) -> Tensor:
        self._check_unmoved()
        # The first token's latents are unlike any other's, so no text starts there.
        head = self.engine.tokenizer.encode([_LEAD])[0]
        encoded = self.engine.tokenizer.with_starts(texts)
        rows = [TokenRow(head, (), tokens) for tokens, _ in encoded]
        results = [torch.empty(0)] * len(texts)
        groups = batches_by_budget(
            range(len(rows)), lambda row: len(rows[row].tokens), self.engine.backbone.batch_tokens
        )
        with progress_bar(len(rows), "Reading", "window", enabled=self.engine.progress, leave=False) as bar:
            for group in groups:
                plan = Plan(Read(layers, len(rows[group[0]].tokens)))
                for batch, output in self._routed([rows[row] for row in group], plan):
                    for row, latents in zip((group[at] for at in batch), output.latents, strict=True):
                        starts = encoded[row][1]
                        results[row] = latents[
                            :, [max(bisect_right(starts, place), 1) - 1 - len(starts) for place in places[row]]
                        ].transpose(0, 1)
                    bar.update(len(batch))
        return torch.cat(results)

    def why_not(self, context: Context) -> str | None:
        return self.engine.why_not_parallel if context == "parallel" else None

    def warn_once(self, message: str) -> None:
        self.engine.warn_once(message)

    def example_length(self, example: int) -> int:
        return len(self.prompter.bare(example).block)

    def fitting(self, examples: Sequence[int]) -> list[int]:
        return list(self.prompter.fitting(tuple(examples)))

    def pieces(self, query: Query) -> list[Query]:
        return [Query(text) for text in self.prompter.pieces(query.fields)]

    def embed(self, texts: Sequence[str]) -> Tensor:
        encoder = self.engine.encoder
        return encoder.embed(texts).to(self.device) if encoder else torch.empty(len(texts), 0, device=self.device)

    def encode(self, context: Context, examples: Sequence[int] | None = None) -> None:
        self._check(context)
        limit = rope_switch(self.engine.backbone.config) or self.prompter.window
        rows = [row for row in self._starts(context, examples) if len(row) < limit]
        self._encoded += [TokenRow(self.prompter.head, (), ()), *rows] if self._is_fitting else []
        with progress_bar(len(rows), "Encoding", "example", enabled=self.engine.progress, leave=False) as bar:
            for start in range(0, len(rows), 64):
                self.route.encode(rows[start : start + 64])
                bar.update(len(rows[start : start + 64]))

    def run(
        self,
        queries: Sequence[Query],
        *,
        context: Context,
        examples: Sequence[int] | None = None,
        exclude: Tensor | None = None,
        read: Read | None = None,
        write: Write | None = None,
        score: Score = False,
    ) -> Output:
        plan = self._plan(queries, read, write, score)
        self._check(context, exclude)
        shots = [None] if context == "sequential" and _have_own_shots(queries) else self._shots(context, examples)
        pairs = _pairs(len(queries), len(shots), exclude if context == "one_shot" else None)
        rows = self._rows(queries, [(query, shots[shot]) for query, shot in pairs], plan, (context, score))
        batches = self._batches(rows, plan, context, examples, exclude)
        output = self._collect(batches, pairs, len(queries), len(shots) if context == "one_shot" else None)
        return replace(output, scores=self.cue_scores.of_labels(output.scores)) if score == "at_cue" else output

    @property
    def cue_scores(self) -> CueScores:
        if self._cue_scores is None:
            raise ValueError("score='at_cue' needs a classification task.")
        return self._cue_scores

    def _weights_now(self) -> str:
        encoded = self.engine.encoder is not None
        return f"{_placement(self.engine.backbone)} {identity.quick_fingerprint(self.engine.backbone)} {encoded}"

    def _check_unmoved(self) -> None:
        """Caches and an aggregator's state stay on the device, and in the dtype, that they were made in."""
        if (now := _placement(self.engine.backbone)) != self._placement:
            raise ValueError(f"This model was fitted on {self._placement}, but its LM is now on {now}. Call fit again.")

    def _check(self, context: Context, exclude: Tensor | None = None) -> None:
        self._check_unmoved()
        if exclude is not None and context == "sequential":
            raise ValueError("The sequential context takes no exclude=; choose its examples with examples=.")
        if context not in get_args(Context):
            raise ValueError(f"context must be one of {get_args(Context)}, not {context!r}.")
        if reason := self.why_not(context):
            raise ValueError(f"This model cannot run the {context} context: {reason}. Use context='zero_shot'.")

    def _shots(self, context: Context, examples: Sequence[int] | None) -> list[Shots]:
        """The examples written before the query, in each of its prompts."""
        if context == "one_shot":
            return [(example,) for example in self._examples(examples)]
        return [self.prompter.fitting(tuple(self._examples(examples))) if context == "sequential" else ()]

    def _starts(self, context: Context, examples: Sequence[int] | None) -> list[TokenRow]:
        """What a context caches."""
        if context == "parallel":
            return [self.prompter.bare(example) for example in self._examples(examples)]
        return [self.prompter.shared(shots) for shots in self._shots(context, examples)]

    def _examples(self, examples: Sequence[int] | None) -> Sequence[int]:
        return range(len(self.prompter.shots)) if examples is None else [int(example) for example in examples]

    def _plan(self, queries: Sequence[Query], read: Read | None, write: Write | None, score: Score) -> Plan:
        labels = self.cue_scores.trie if score == "at_cue" else self._labels if score else None
        plan = Plan(read, write, labels, bool(score) and labels is None)
        if queries and plan.sees_generated:
            plan = replace(plan, generated=len(queries[0].generated))
        plan.check(queries, self.depth)
        if any(tap.site == "post_attention" for tap in plan.taps):
            self.engine.locate_post_attention()
        return plan

    def _rows(
        self, queries: Sequence[Query], pairs: Sequence[tuple[int, Shots | None]], plan: Plan, call: Any
    ) -> list[TokenRow]:
        """A row for each query behind its shots. While decoding, it continues the same call of the step before."""
        call = call, plan.read, plan.write and (plan.write.layers, plan.write.last_tokens)
        decode_states = [_decode_state(queries[query], (shots, call)) for query, shots in pairs]
        prompts = [decode_state.prompt for decode_state in decode_states if decode_state and decode_state.prompt]
        if len(prompts) < len(pairs):
            last_tokens = max((tap.last_tokens for tap in plan.taps), default=1)
            shared = [(shots, queries[query].fields) for query, shots in pairs if shots is not None]
            prompts = self.prompter.rows(shared, last_tokens) if shared else self.prompter.own_rows(queries)
        rows = []
        for prompt, decode_state, (query, shots) in zip(prompts, decode_states, pairs, strict=True):
            if plan.read and plan.read.fields and len(text := queries[query].fields) > 1:
                prompt.fields = self.prompter.field_tokens(shots or (), text, prompt)
            tokens = prompt.tokens + queries[query].generated[: plan.generated]
            rows.append(replace(prompt, tokens=tokens, query=query, decode_state=decode_state))
            if decode_state:
                decode_state.prompt = prompt
        for each in queries:
            each.runs_this_step += 1
        return rows

    def _batches(
        self, rows: list[TokenRow], plan: Plan, context: Context, examples: Sequence[int] | None, exclude: Tensor | None
    ) -> Batches:
        if context == "parallel":
            blocks = self._starts(context, examples)
            return run_parallel(self.engine.backbone, self.route, self.prompter.head, blocks, exclude, rows, plan)
        return self._routed(rows, plan) if plan.sees_generated else self._once(rows, plan)

    def _routed(self, rows: Sequence[TokenRow], plan: Plan) -> Batches:
        switch = rope_switch(self.engine.backbone.config)
        if switch is None:
            yield from self.route.run(rows, plan)
            return
        # Rows past LongRoPE's switch cannot use caches made before it, nor share a batch with shorter rows.
        for route, long in ((self.route, False), (PlainRoute(self.engine.backbone, min_width=switch + 1), True)):
            if chosen := [index for index, row in enumerate(rows) if (plan.length(row) > switch) == long]:
                for batch, output in route.run([rows[index] for index in chosen], plan):
                    yield [chosen[index] for index in batch], output

    def _once(self, rows: Sequence[TokenRow], plan: Plan) -> Batches:
        """For runs that generated tokens cannot affect: later steps of decoding get the first step's latents."""
        known = [row.decode_state.latents for row in rows if row.decode_state and row.decode_state.latents is not None]
        if len(known) == len(rows):
            yield list(range(len(rows))), Output(torch.stack(known), torch.empty(len(rows), 0, device=self.device))
            return
        decode_states = [row.decode_state for row in rows]
        for row in rows:
            row.decode_state = None
        for batch, output in self._routed(rows, plan):
            for index, latents in zip(batch, output.latents, strict=True):
                if decode_state := decode_states[index]:
                    decode_state.latents = latents
            yield batch, output

    def _collect(self, batches: Batches, pairs: Sequence[list[int]], queries: int, shots: int | None) -> Output:
        """Puts each row's results in its cell of a grid [queries, shots], or [queries]."""
        cells = [query * (shots or 1) + shot for query, shot in pairs]
        shape = (queries,) if shots is None else (queries, shots)
        grids: dict[str, Tensor] = {}
        with progress_bar(len(cells), "Running", "prompt", enabled=self.engine.progress, leave=False) as bar:
            for batch, output in batches:
                at = to_device(torch.tensor([cells[index] for index in batch]), output.scores.device)
                for part in fields(output):
                    values = getattr(output, part.name)
                    if part.name not in grids:
                        grids[part.name] = values.new_zeros(torch.Size(shape).numel(), *values.shape[1:])
                    grids[part.name][at] = values
                bar.update(len(batch))
        return Output(**{name: grid.unflatten(0, shape) for name, grid in grids.items()})


def _placement(backbone: Backbone) -> str:
    return f"{backbone.device} in {backbone.dtype_name}"


def _have_own_shots(queries: Sequence[Query]) -> bool:
    return any(query.shots is not None for query in queries)


def _pairs(queries: int, shots: int, exclude: Tensor | None) -> list[list[int]]:
    """The numbers of the query and of its shots, for each prompt to run."""
    wanted = torch.ones(queries, shots, dtype=torch.bool)
    if pairs := (wanted if exclude is None else wanted & ~exclude.cpu()).nonzero().tolist():
        return pairs
    raise ValueError("There is nothing to run: no queries, or every example is excluded.")


def _decode_state(query: Query, description: Any) -> DecodeState | None:
    if query.decode_states is None:
        return None
    return query.decode_states.setdefault((query.runs_this_step, description), DecodeState())
