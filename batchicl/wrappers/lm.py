"""The `LM` protocol: a model bound to one task and its examples."""

import copy
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, get_args

import torch
from torch import Tensor

from batchicl.protocol import Context, Output, Query, Read, Score, Write
from batchicl.utils.feature_cache import FeatureCache, Row
from batchicl.utils.hashing import digest_of
from batchicl.utils.progress import progress_bar
from batchicl.wrappers import saved_features
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.model import identity
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.routes import dispatch, prompt_rows
from batchicl.wrappers.routes.packed import PackedRoute
from batchicl.wrappers.routes.parallel import run_parallel
from batchicl.wrappers.routes.plan import Plan
from batchicl.wrappers.routes.route import Batches, Route, batches_by_budget
from batchicl.wrappers.routes.rules import rope_switch
from batchicl.wrappers.text.labels import CueScores, LabelTrie
from batchicl.wrappers.text.prompter import Prompter
from batchicl.wrappers.text.rows import TokenRow

# The first token's latents are unlike any other's, so a text that is read bare follows these words.
_LEAD = "Text:"
# Examples are encoded this many at a time, so that the progress bar moves. It is a rough choice, not tuned.
EXAMPLES_PER_STEP = 64


class TaskLM:
    """A task LM runs one task's prompts, and caches what a fit reads. It is the one implementation of `protocol.LM`."""

    def __init__(self, engine: Engine, prompter: Prompter) -> None:
        self.engine = engine
        self.prompter = prompter
        self._placement = _placement(engine.backbone)
        self.cache: FeatureCache | None = None
        """`cached` uses this cache. There is one during a fit, and in the copies that `with_cache` makes."""
        self.fit_cache = FeatureCache()
        """This cache holds the features that the fit read, which later fits and queries take over."""
        self._saved_keys: set[str] = set()  # a save may hold these keys of `fit_cache`
        self._is_fitting = False
        self._made_with = ""  # this describes the LM's weights at the time of the fit
        self._encoded: list[TokenRow] = []  # the fit encoded these rows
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
        """The route runs this task's rows, and holds the cached keys and values of its examples."""
        return self.engine.new_route()

    @contextmanager
    def fitting_after(self, earlier: "TaskLM | Mapping[str, Tensor] | None") -> Iterator[None]:
        """Open a context for a fit, which takes the features and caches that it can from an earlier fit or a save.

        They are all keyed by content, so they serve even if the examples have changed.
        """
        rows: Mapping[str, Row] = {}
        self._made_with = self._weights_now()
        if isinstance(earlier, TaskLM) and earlier._made_with == self._made_with:
            # Caches of examples that have gone are dropped when this fit has shown which ones it needs.
            rows = earlier.fit_cache.rows | (earlier.cache.rows if earlier.cache else {})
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
        other.route = self.route  # the route is made on first use, and must be shared for its examples' caches
        other.cache = cache or self.cache or FeatureCache()
        other.cache.bind((self.engine, self._made_with))
        other._is_fitting = False  # so no save gets what the copy reads
        return other

    def has_changed(self) -> bool:
        """Return whether the LM has moved, or got other weights, since the fit."""
        return self._weights_now() != self._made_with

    def as_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that `fitting_after` takes from a save, or none if the LM has changed since the fit."""
        if self.has_changed():
            return {}
        features = saved_features.as_tensors({key: self.fit_cache.rows[key] for key in self._saved_keys})
        caches = self.route.as_tensors(self._encoded) if isinstance(self.route, PackedRoute) else {}
        return features | caches

    def cached(
        self, keys: Sequence[Any], compute: Callable[[list[int]], Sequence[Tensor]], bare: bool = False
    ) -> Sequence[Tensor]:
        if self.cache is None or torch.is_grad_enabled():
            return compute(list(range(len(keys))))
        frame = True if bare else self.prompter.frame  # bare rows do not depend on the task's wording
        digests = [digest_of(frame, key) for key in keys]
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
        backbone = self.engine.backbone
        head = self.engine.tokenizer.encode([_LEAD])[0]
        encoded = self.engine.tokenizer.with_starts(texts)
        rows = [TokenRow(head, (), tokens) for tokens, _ in encoded]
        results = [torch.empty(0)] * len(texts)
        groups = batches_by_budget(range(len(rows)), lambda row: len(rows[row].tokens), backbone.batch_tokens)
        with progress_bar(len(rows), "Reading", "window", enabled=self.engine.progress, leave=False) as bar:
            for group in groups:
                longest = len(rows[group[0]].tokens)
                plan = Plan(Read(layers, last_tokens=longest))
                for batch, output in dispatch.run_rows(backbone, self.route, [rows[row] for row in group], plan):
                    for at, latents in zip(batch, output.latents, strict=True):
                        row = group[at]
                        _, starts = encoded[row]
                        results[row] = latents[:, _tokens_from_end(starts, places[row])].transpose(0, 1)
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
        rows = [row for row in prompt_rows.cached_starts(self.prompter, context, examples) if len(row) < limit]
        if self._is_fitting:
            self._encoded += [TokenRow(self.prompter.head, (), ()), *rows]
        with progress_bar(len(rows), "Encoding", "example", enabled=self.engine.progress, leave=False) as bar:
            for start in range(0, len(rows), EXAMPLES_PER_STEP):
                some_rows = rows[start : start + EXAMPLES_PER_STEP]
                self.route.encode(some_rows)
                bar.update(len(some_rows))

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
        grid = prompt_rows.prompt_grid(self.prompter, queries, context, examples, exclude)
        rows = prompt_rows.token_rows(self.prompter, queries, grid.prompts, plan, call=(context, score))
        batches = self._batches(rows, plan, context, examples, exclude)
        output = dispatch.collect(batches, grid.cells, grid.shape, self.progress)
        if score == "at_cue":
            output.scores = self.cue_scores.of_labels(output.scores)
        return output

    @property
    def cue_scores(self) -> CueScores:
        """This object scores the labels from the prediction at the cue. Only a classification task has one."""
        if self._cue_scores is None:
            raise ValueError("score='at_cue' needs a classification task.")
        return self._cue_scores

    def _weights_now(self) -> str:
        """Describe the LM's device, dtype and weights, and whether it has an encoder, since features depend on them."""
        has_encoder = self.engine.encoder is not None
        return f"{_placement(self.engine.backbone)} {identity.quick_fingerprint(self.engine.backbone)} {has_encoder}"

    def _check_unmoved(self) -> None:
        """Raise if the LM has another device or dtype, since caches and an aggregator's state keep the old ones."""
        now = _placement(self.engine.backbone)
        if now != self._placement:
            raise ValueError(f"This model was fitted on {self._placement}, but its LM is now on {now}. Call fit again.")

    def _check(self, context: Context, exclude: Tensor | None = None) -> None:
        """Raise if the LM has moved, or cannot run this context with these arguments."""
        self._check_unmoved()
        if exclude is not None and context == "sequential":
            raise ValueError("The sequential context takes no exclude=; choose its examples with examples=.")
        if context not in get_args(Context):
            raise ValueError(f"context must be one of {get_args(Context)}, not {context!r}.")
        if reason := self.why_not(context):
            raise ValueError(f"This model cannot run the {context} context: {reason}. Use context='zero_shot'.")

    def _plan(self, queries: Sequence[Query], read: Read | None, write: Write | None, score: Score) -> Plan:
        """Return the checked plan for a run. A task without labels is scored on its next token."""
        if score == "at_cue":
            plan = Plan(read, write, labels=self.cue_scores.trie)
        elif score:
            plan = Plan(read, write, labels=self._labels, next_token=self._labels is None)
        else:
            plan = Plan(read, write)
        if queries and plan.sees_generated:
            plan = replace(plan, generated=len(queries[0].generated))
        plan.check(queries, self.depth)
        if any(tap.site == "post_attention" for tap in plan.taps):
            self.engine.locate_post_attention()
        return plan

    def _batches(
        self, rows: list[TokenRow], plan: Plan, context: Context, examples: Sequence[int] | None, exclude: Tensor | None
    ) -> Batches:
        """Run the rows in the way that suits their context and plan."""
        backbone = self.engine.backbone
        if context == "parallel":
            blocks = prompt_rows.cached_starts(self.prompter, context, examples)
            return run_parallel(backbone, self.route, self.prompter.head, blocks, exclude, rows, plan)
        if plan.sees_generated:
            return dispatch.run_rows(backbone, self.route, rows, plan)
        return dispatch.run_rows_once(backbone, self.route, rows, plan)


def _placement(backbone: Backbone) -> str:
    return f"{backbone.device} in {backbone.dtype_name}"


def _tokens_from_end(starts: Sequence[int], places: Sequence[int]) -> list[int]:
    """Return the negative index of the last token that starts at or before each character place, or of the first."""
    tokens = [max(bisect_right(starts, place) - 1, 0) for place in places]
    return [token - len(starts) for token in tokens]
