"""One forward pass with hooks that read and write the residual stream, stop early and pick logits."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from batchicl.protocol import Output, Read, Site, Write
from batchicl.utils import autocast
from batchicl.utils.tensors import to_device
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.model.precision import can_refine, refined_logits
from batchicl.wrappers.routes.plan import Plan
from batchicl.wrappers.text.rows import TokenRow


class _StopEarly(Exception):
    """A hook raises this to leave the model's forward method once nothing more is needed from it."""


class HookedForward:
    """This class runs one forward pass over a batch, with the hooks that carry out a plan.

    `ends` locates each row in `input_ids.flatten()`: one past its last token, where its label tokens start.
    In a `resumed` pass a row has only its newest token in the batch.
    """

    def __init__(
        self,
        backbone: Backbone,
        plan: Plan,
        input_ids: Tensor,
        ends: Sequence[int],
        rows: Sequence[TokenRow] = (),
        resumed: bool = False,
    ) -> None:
        self.backbone = backbone
        self.plan = plan
        self.resumed = resumed
        self.input_ids = to_device(input_ids, backbone.device)
        self.ends = to_device(torch.tensor(ends), backbone.device)
        self.rows = rows
        self._latents: dict[int, Tensor] = {}
        self._logits_picked = False
        self._thread = threading.get_ident()

    @autocast.suspend()
    def run(self, **model_arguments: Any) -> Output:
        """Call the model with these arguments, and return the latents and scores that the plan asks for."""
        plan = self.plan
        logits = None
        with self.backbone.borrowed(), ExitStack() as self._hooks:
            self._add_hooks()
            with suppress(_StopEarly):
                logits = self.backbone.forward(self.input_ids, **model_arguments).logits
        output = Output(*torch.empty(2, len(self.ends), 0, device=self.backbone.device))
        if plan.read:
            if missed := set(plan.read.layers) - set(self._latents):
                raise ValueError(f"The model never called block {min(missed)}. Pass blocks= to name its blocks.")
            output.latents = torch.stack([self._latents[layer] for layer in plan.read.layers], 1)
        if logits is not None:
            output.scores = self._scores(logits)
        return output

    def _scores(self, logits: Tensor) -> Tensor:
        """Return each row's log-probabilities of the labels or, if the plan has none, of every next token."""
        if not self._logits_picked:
            logits = self._scored_positions(logits)
        logits = logits.reshape(len(self.ends), -1, logits.shape[-1]).to(self.backbone.device)
        if self.plan.labels:
            return self.plan.labels.score(logits)
        return logits[:, 0].float().log_softmax(-1)

    def _add_hooks(self) -> None:
        # Hooks on one module run in the order added: read, write, stop.
        plan = self.plan
        if plan.read:
            self._add_read_hooks(plan.read)
        if plan.write:
            self._add_write_hooks(plan.write)
        if plan.scores:
            self._add_head_hooks()
        elif plan.read:
            self._hook_layer(max(plan.read.layers), plan.read.site, self._stop)
        else:  # the pass only fills a cache
            self._hook_layer(len(self.backbone.blocks) - 1, "block", self._stop)

    def _add_read_hooks(self, read: Read) -> None:
        generated = self.plan.generated if read.generated else 0
        positions = self._positions(read.last_tokens, read.last_tokens + generated)
        pooling = self._pooling() if read.pooled and not self.resumed else None
        for layer in read.layers:
            self._hook_layer(layer, read.site, partial(self._read, layer, positions, pooling))

    def _add_write_hooks(self, write: Write) -> None:
        positions = self._positions(write.last_tokens, write.values.shape[2])
        if not positions.numel():  # all the written tokens are in the cache already
            return
        queries = [row.query for row in self.rows]
        values = write.values[:, :, -positions.shape[1] :][queries]
        for index, layer in enumerate(write.layers):
            self._hook_layer(layer, write.site, partial(self._write, positions, values[:, index], write.site))

    def _add_head_hooks(self) -> None:
        """Make the LM's head compute only the logits that are scored, and refine them if it runs in half precision."""
        head = self.backbone.base.get_output_embeddings()
        if head is None:
            return
        # Narrowing the head's input, unlike calling the head, keeps any rescaling that the model does after it.
        self._hooks.enter_context(head.register_forward_pre_hook(self._on_this_thread(self._pick_logits)))
        if can_refine(head):
            refine = partial(refined_logits, self.plan.labels.vocabulary if self.plan.labels else [])
            self._hooks.enter_context(head.register_forward_hook(self._on_this_thread(refine)))

    def _positions(self, last_tokens: int, count: int) -> Tensor:
        """Return the flat indices [rows, tokens] of `count` tokens, starting at the prompt's `last_tokens`.

        A resumed pass holds only the newest token, so earlier ones are left out.
        """
        start = -self.plan.generated - last_tokens
        first_in_batch = max(start, -1) if self.resumed else start
        offsets = torch.tensor(range(first_in_batch, start + count), dtype=torch.long, device=self.ends.device)
        # A row that is too short to have these tokens gets those of the row before.
        return (self.ends[:, None] + offsets).clamp_min(0)

    def _pooling(self) -> tuple[Tensor, Tensor]:
        """Return the positions [rows, longest] of each query's tokens, and the weights [rows, means, longest].

        Positions count back from the prompt's last token, and are padded with repeats. The first mean is over the whole
        query, and any others are over its fields.
        """
        counts = torch.tensor([row.pooled for row in self.rows])[:, None]
        back = torch.arange(max(row.pooled for row in self.rows))
        positions = self.ends[:, None] - 1 - self.plan.generated - back.minimum(counts - 1).to(self.ends.device)
        spans = [[(span.start, span.stop) for span in (range(row.pooled), *row.fields)] for row in self.rows]
        starts, stops = torch.tensor(spans).split(1, -1)
        in_span = (starts <= back) & (back < stops)
        return positions, (in_span / (stops - starts)).to(self.ends.device)

    def _hook_layer(self, layer: int, site: Site, action: Callable[[Tensor], Tensor | None]) -> None:
        """Call `action` on the residual stream at a layer's site. Its result, if any, replaces a block's output."""

        def after_block(module: nn.Module, args: Any, output: Any) -> Any:
            if isinstance(output, Tensor):
                return action(output)
            hidden = action(output[0])
            return None if hidden is None else type(output)([hidden, *output[1:]])

        def before_mlp(module: nn.Module, args: Any) -> None:
            action(args[0])

        if site == "block":
            handle = self.backbone.blocks[layer].register_forward_hook(self._on_this_thread(after_block))
        else:
            assert self.backbone.post_attention_modules is not None
            module = self.backbone.post_attention_modules[layer]
            handle = module.register_forward_pre_hook(self._on_this_thread(before_mlp))
        self._hooks.enter_context(handle)

    def _on_this_thread(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        """Make a hook ignore other threads, from which the model's owner may be calling it outside our lock."""
        if autocast.asked_dtype(self.backbone.device):  # hooks run inside the model, and so inside its autocast
            hook = autocast.suspend()(hook)
        return lambda *args: hook(*args) if threading.get_ident() == self._thread else None

    def _by_token(self, hidden: Tensor, positions: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Return a view [batch, width, ...] of `hidden`, and an index of the flat `positions` into that view."""
        batch, width = self.input_ids.shape
        if hidden.ndim == 2:
            hidden = hidden.view(batch, -1, hidden.shape[-1])
        elif hidden.ndim == 4 and hasattr(self.backbone.config, "altup_num_inputs"):
            hidden = hidden.movedim(0, 2)  # Gemma 3n keeps its residual streams on the first axis
        positions = positions.to(hidden.device)
        return hidden[:, -width:], (positions // width, positions % width)  # prompt tuning prepends tokens

    def _read(self, layer: int, positions: Tensor, pooling: tuple[Tensor, Tensor] | None, hidden: Tensor) -> None:
        def states(at: Tensor) -> Tensor:
            view, index = self._by_token(hidden, at)
            return view[index].flatten(2).to(self.backbone.device, torch.float32)

        parts = [states(positions)]
        if pooling is not None:
            pooled_positions, weights = pooling
            units = nn.functional.normalize(states(pooled_positions), dim=-1)
            parts.append(weights @ units)
        self._latents[layer] = torch.cat(parts, 1)

    def _write(self, positions: Tensor, values: Tensor, site: Site, hidden: Tensor) -> Tensor:
        # After attention the write must be in place, or the skip connection around the MLP would miss it.
        if site == "block":
            hidden = hidden.clone()
        view, index = self._by_token(hidden, positions)
        view[index] = values.to(hidden).unflatten(-1, view.shape[2:])
        return hidden

    def _stop(self, hidden: Tensor) -> None:
        raise _StopEarly

    def _pick_logits(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self._logits_picked = True
        return (self._scored_positions(args[0]), *args[1:])

    def _scored_positions(self, hidden: Tensor) -> Tensor:
        """Return the states [1, rows * trie nodes, width] at each prompt's last token and at its label tokens."""
        offsets = torch.arange(-1, len(self.plan.label_tokens), device=self.ends.device)
        view, index = self._by_token(hidden, (self.ends[:, None] + offsets).view(1, -1))
        return view[index]
