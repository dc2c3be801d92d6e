"""The `LM` protocol: a model bound to one task and its examples."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cached_property
from typing import Any, get_args

import torch
from torch import Tensor

from batchicl.progress import progress_bar
from batchicl.protocol import Context, Output, Query, Read, Score, Site, Write
from batchicl.wrappers.backbone import Backbone
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.labels import CueScores, LabelTrie
from batchicl.wrappers.parallel import run_parallel
from batchicl.wrappers.plain import PlainRoute
from batchicl.wrappers.prompter import Prompter, Shots
from batchicl.wrappers.rows import Batches, Job, Route, Row, Trail
from batchicl.wrappers.rules import rope_switch


class TaskLM:
    def __init__(self, engine: Engine, prompter: Prompter) -> None:
        self.engine, self.prompter = engine, prompter
        self._placement = _placement(engine.backbone)
        self._labels = LabelTrie(prompter.answers.labels) if prompter.answers.labels else None

    @property
    def depth(self) -> int:
        return len(self.engine.backbone.blocks)

    @property
    def device(self) -> torch.device:
        self._check_unmoved()
        return self.engine.backbone.device

    @cached_property
    def route(self) -> Route:
        return self.engine.new_route()

    def reuse_caches(self, other: "TaskLM") -> None:
        """Caches are keyed by tokens, so those behind a changed instruction are left behind."""
        if other._placement != self._placement:
            return
        starts = [self._starts(context, None) for context in ("zero_shot", "one_shot", "parallel")]
        self.route = other.route.reusing([row for rows in starts for row in rows])

    def why_not(self, context: Context) -> str | None:
        return self.engine.why_not_parallel if context == "parallel" else None

    def warn_once(self, message: str) -> None:
        self.engine.warn_once(message)

    def example_length(self, example: int) -> int:
        return len(self.prompter.bare(example).block)

    def fitting(self, examples: Sequence[int]) -> list[int]:
        return list(self.prompter.fitting(tuple(examples)))

    def encode(self, context: Context, examples: Sequence[int] | None = None) -> None:
        self._check_unmoved()
        self._check_context(context)
        limit = rope_switch(self.engine.backbone.config) or self.prompter.window
        rows = [row for row in self._starts(context, examples) if len(row) < limit]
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
        self._check_unmoved()
        job = self._job(queries, read, write, score)
        self._check_context(context)
        if exclude is not None and context == "sequential":
            raise ValueError("The sequential context takes no exclude=; choose its examples with examples=.")
        shots = self._shots(context, examples)
        wanted = torch.ones(len(queries), len(shots), dtype=torch.bool)
        if exclude is not None and context == "one_shot":
            wanted &= ~exclude.cpu()
        pairs = wanted.nonzero().tolist()
        if not pairs:
            raise ValueError("There is nothing to run: no queries, or every example is excluded.")

        last_tokens = max(tap.last_tokens if tap else 1 for tap in (read, write))
        description = context, read, write and (write.layers, write.last_tokens), score
        trails = [_trail(queries[query], (shots[shot], description)) for query, shot in pairs]
        prompts = [trail.prompt for trail in trails if trail and trail.prompt]
        if len(prompts) < len(pairs):
            prompts = self.prompter.rows([(shots[shot], queries[query].fields) for query, shot in pairs], last_tokens)
        rows = []
        for prompt, trail, (query, _) in zip(prompts, trails, pairs, strict=True):
            tokens = prompt.tokens + queries[query].generated[: job.generated]
            rows.append(replace(prompt, tokens=tokens, query=query, trail=trail))
            if trail:
                trail.prompt = prompt
        for query in queries:
            query.runs_this_step += 1

        if context == "parallel":
            blocks = self._starts(context, examples)
            batches = run_parallel(self.engine.backbone, self.route, self.prompter.head, blocks, exclude, rows, job)
        elif score or (read and read.generated):
            batches = self._batches(rows, job)
        else:
            batches = self._once(rows, job)
        cells = [query * len(shots) + shot for query, shot in pairs]
        output = self._collect(batches, cells, (len(queries), len(shots)) if context == "one_shot" else (len(queries),))
        if score == "at_cue":
            output.scores = self._cue_scores.of_labels(output.scores)
        return output

    @cached_property
    def _cue_scores(self) -> CueScores:
        if self._labels is None:
            raise ValueError("score='at_cue' needs a classification task.")
        return CueScores(self.prompter.answers.unterminated)

    def _check_unmoved(self) -> None:
        """Caches and an aggregator's state stay on the device, and in the dtype, that they were made in."""
        if (now := _placement(self.engine.backbone)) != self._placement:
            raise ValueError(f"This model was fitted on {self._placement}, but its LM is now on {now}. Call fit again.")

    def _check_context(self, context: Context) -> None:
        if context not in get_args(Context):
            raise ValueError(f"context must be one of {get_args(Context)}, not {context!r}.")
        if reason := self.why_not(context):
            raise ValueError(f"This model cannot run the {context} context: {reason}. Use context='zero_shot'.")

    def _shots(self, context: Context, examples: Sequence[int] | None) -> list[Shots]:
        """The examples written before the query, in each of its prompts."""
        if context == "one_shot":
            return [(example,) for example in self._examples(examples)]
        return [self.prompter.fitting(tuple(self._examples(examples))) if context == "sequential" else ()]

    def _starts(self, context: Context, examples: Sequence[int] | None) -> list[Row]:
        """What a context caches."""
        if context == "parallel":
            return [self.prompter.bare(example) for example in self._examples(examples)]
        return [self.prompter.shared(shots) for shots in self._shots(context, examples)]

    def _examples(self, examples: Sequence[int] | None) -> Sequence[int]:
        return range(len(self.prompter.shots)) if examples is None else [int(example) for example in examples]

    def _job(self, queries: Sequence[Query], read: Read | None, write: Write | None, score: Score) -> Job:
        if not (read or score):
            raise ValueError("run needs read= or score=True.")
        taps = [tap for tap in (read, write) if tap]
        for tap in taps:
            if not tap.layers or not all(0 <= layer < self.depth for layer in tap.layers):
                raise ValueError(f"Layers {list(tap.layers)} are out of range: blocks count 0 to {self.depth - 1}.")
            if tap.site not in get_args(Site):
                raise ValueError(f"site must be one of {get_args(Site)}, not {tap.site!r}.")
            if tap.last_tokens < 1:
                raise ValueError(f"last_tokens must be at least 1, not {tap.last_tokens}.")
        lengths = {len(query.generated) for query in queries} or {0}
        if len(lengths) > 1:
            raise ValueError("The queries of one run must have generated equally many tokens.")
        generated = lengths.pop() if score or (read and read.generated) else 0
        if write:
            axes = (len(queries), len(write.layers))
            if write.values.ndim != 4 or write.values.shape[:2] != axes:
                raise ValueError(f"Written values must be [queries, layers, tokens, hidden], not {write.values.shape}.")
            if write.values.shape[2] > write.last_tokens + generated:
                raise ValueError("The written values cover more tokens than last_tokens and those generated.")
        if any(tap.site == "post_attention" for tap in taps):
            self.engine.locate_post_attention()
        labels = self._cue_scores.trie if score == "at_cue" else self._labels if score else None
        return Job(read, write, labels, bool(score) and labels is None, generated)

    def _batches(self, rows: Sequence[Row], job: Job) -> Batches:
        switch = rope_switch(self.engine.backbone.config)
        if switch is None:
            yield from self.route.run(rows, job)
            return
        # Rows past LongRoPE's switch cannot use caches made before it, nor share a batch with shorter rows.
        for route, long in ((self.route, False), (PlainRoute(self.engine.backbone, min_width=switch + 1), True)):
            if chosen := [index for index, row in enumerate(rows) if (job.length(row) > switch) == long]:
                for batch, output in route.run([rows[index] for index in chosen], job):
                    yield [chosen[index] for index in batch], output

    def _once(self, rows: Sequence[Row], job: Job) -> Batches:
        """For runs that generated tokens cannot affect: later steps of decoding get the first step's latents."""
        known = [row.trail.latents for row in rows if row.trail and row.trail.latents is not None]
        if len(known) == len(rows):
            yield list(range(len(rows))), Output(torch.stack(known), torch.empty(len(rows), 0, device=self.device))
            return
        trails = [row.trail for row in rows]
        for row in rows:
            row.trail = None
        for batch, output in self._batches(rows, job):
            for index, latents in zip(batch, output.latents, strict=True):
                if trail := trails[index]:
                    trail.latents = latents
            yield batch, output

    def _collect(self, batches: Batches, cells: Sequence[int], shape: tuple[int, ...]) -> Output:
        """Puts each row's results in its cell of a grid of this shape."""
        grids: dict[str, Tensor] = {}
        with progress_bar(len(cells), "Running", "prompt", enabled=self.engine.progress, leave=False) as bar:
            for batch, output in batches:
                for part in fields(output):
                    values = getattr(output, part.name)
                    if part.name not in grids:
                        grids[part.name] = values.new_zeros(torch.Size(shape).numel(), *values.shape[1:])
                    grids[part.name][[cells[index] for index in batch]] = values
                bar.update(len(batch))
        return Output(**{name: grid.unflatten(0, shape) for name, grid in grids.items()})


def _placement(backbone: Backbone) -> str:
    return f"{backbone.device} in {str(backbone.dtype).removeprefix('torch.')}"


def _trail(query: Query, description: Any) -> Trail | None:
    if query.trails is None:
        return None
    return query.trails.setdefault((query.runs_this_step, description), Trail())
