"""Short experiments on the model itself, for what its configuration does not tell."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from batchicl.protocol import Output, Read
from batchicl.utils import autocast
from batchicl.wrappers.model import memory
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.routes.plan import Plan
from batchicl.wrappers.routes.route import PlainRoute, Route
from batchicl.wrappers.text.labels import LabelTrie
from batchicl.wrappers.text.rows import TokenRow
from batchicl.wrappers.text.tokenizer import Tokens

# Rounding alone keeps a relative error under the first figure in float32, and under the second in half precision,
# TF32 or int8. They are rough choices, under which every architecture in the tests gets its expected route.
FULL_PRECISION_TOLERANCE = 2e-4
LOW_PRECISION_TOLERANCE = 0.1
# A transplant must match this many times more closely than a route. It is a rough choice, checked in the same way.
TRANSPLANT_STRICTNESS = 5
# In int8, the latents of a trial may be this far from the exact ones, as a share of their spread over the tokens.
# SmolLM2-135M, SmolLM2-360M and pythia-160m are at 0.05, so this allows half as much again.
INT8_TOLERANCE = 0.075
# That trial has this many tokens, which is a rough choice.
INT8_TRIAL_TOKENS = 24
# Control tokens lie at both ends of a vocabulary, so trials draw tokens from between these shares of it. They are rough
# choices, and the lengths and seeds of the trials' prompts are arbitrary.
LOWEST_TOKEN_SHARE = 1 / 8
HIGHEST_TOKEN_SHARE = 1 / 2

Others = ParamSpec("Others")
Verdict = TypeVar("Verdict")


def _probe(probe: Callable[Concatenate[Backbone, Others], Verdict]) -> Callable[Concatenate[Backbone, Others], Verdict]:
    """Make a probe run with no rounding but that of the model's dtype, which `_tolerance` allows for."""

    @wraps(probe)
    def run(backbone: Backbone, /, *args: Others.args, **kwargs: Others.kwargs) -> Verdict:
        with torch.no_grad(), autocast.suspend(for_lm_too=True), _unrounded_inputs(backbone):
            return probe(backbone, *args, **kwargs)

    return run


@contextmanager
def _unrounded_inputs(backbone: Backbone) -> Iterator[None]:
    """Make torch's dynamically quantised linear layers multiply in float32, on this thread.

    They scale their input by its range over the whole batch, so one token's result depends on another's. That rounding
    is as large as the faults that the probes look for, so no tolerance could tell the two apart.
    """
    thread = threading.get_ident()

    def exact(layer: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if threading.get_ident() != thread:
            return output
        return nn.functional.linear(args[0], layer.weight().dequantize(), layer.bias())

    with backbone.lock, ExitStack() as hooks:
        for module in backbone.model.modules():
            # The class is matched by its name, because torch has deprecated its package.
            if f"{type(module).__module__}.{type(module).__name__}".endswith("quantized.dynamic.modules.linear.Linear"):
                hooks.enter_context(module.register_forward_hook(exact))
        yield


def _tokens(backbone: Backbone, count: int, seed: int) -> Tokens:
    """Return random ids from the middle of the vocabulary."""
    size = backbone.base.get_input_embeddings().weight.shape[0]
    lowest = int(size * LOWEST_TOKEN_SHARE)
    highest = int(size * HIGHEST_TOKEN_SHARE)
    generator = torch.Generator().manual_seed(seed)
    return tuple(torch.randint(lowest, highest, (count,), generator=generator).tolist())


def _tolerance(backbone: Backbone) -> float:
    """Return the relative error that rounding alone stays under."""
    uses_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    dtypes = {backbone.dtype, *(layer.compute_dtype or backbone.dtype for layer in backbone.layers_in_4_bits)}
    if min(torch.finfo(dtype).bits for dtype in dtypes) < 32 or uses_tf32 or backbone.is_int8:
        return LOW_PRECISION_TOLERANCE
    return FULL_PRECISION_TOLERANCE


def _error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-12))


def _run(route: Route, rows: Sequence[TokenRow], plan: Plan) -> Output:
    """Run all the rows, and return one output in their order."""
    batches = list(route.run(rows, plan))
    order = torch.tensor([index for indices, _ in batches for index in indices]).argsort()
    return Output(
        latents=torch.cat([output.latents for _, output in batches])[order],
        scores=torch.cat([output.scores for _, output in batches])[order],
    )


@_probe
def check_causal(backbone: Backbone) -> None:
    """Raise if later tokens change the states of earlier ones."""
    row = TokenRow((), (), _tokens(backbone, 3, seed=0))
    read = Read((len(backbone.blocks) - 1,), last_tokens=3)
    first, second = (
        _run(PlainRoute(backbone), [row], Plan(read, labels=LabelTrie([_tokens(backbone, 7, seed)]))).latents
        for seed in (1, 2)
    )
    if _error(first, second) > _tolerance(backbone):
        raise ValueError(f"{type(backbone.base).__name__} is not a causal language model: it attends to later tokens.")


@_probe
def why_route_fails(backbone: Backbone, route: Route) -> str | None:
    """Return why a route differs from the plain one, or None. The trial has uneven lengths and branching labels."""
    head = _tokens(backbone, 3, seed=0)
    shapes = [(1, 4), (1, 2), (14, 2)]  # example and query lengths: the short example gets much padding
    rows = [
        TokenRow(head, _tokens(backbone, block, block), _tokens(backbone, query, query + 20)) for block, query in shapes
    ]
    labels = LabelTrie([_tokens(backbone, 3, seed=30), _tokens(backbone, 2, seed=31)])
    plan = Plan(Read((len(backbone.blocks) // 2,), last_tokens=2), labels=labels)
    expected = _run(PlainRoute(backbone), rows, plan)
    try:
        actual = _run(route, rows, plan)
    except Exception as error:  # a model may reject an unfamiliar cache or mask in any way
        if memory.ran_out(error):  # that says nothing of the route, and a refusal would be remembered
            raise
        return f"a trial raised {type(error).__name__}: {error}"
    pairs = [*zip(actual.latents, expected.latents, strict=True), (actual.scores, expected.scores)]
    if not all(_error(*pair) <= _tolerance(backbone) for pair in pairs):
        return "a trial differed from the plain route"
    return None


@_probe
def keeps_close_in_int8(backbone: Backbone) -> bool:
    """Return whether int8 moves the latents little. If it does not, its weights are freed."""
    row = TokenRow((), (), _tokens(backbone, INT8_TRIAL_TOKENS, seed=0))
    read = Read(tuple(range(len(backbone.blocks))), last_tokens=INT8_TRIAL_TOKENS - 1)  # the first is unlike the rest
    exact, rounded = (
        nn.functional.normalize(_run(PlainRoute(each), [row], Plan(read)).latents[0], dim=-1)  # [blocks, tokens, width]
        for each in (backbone, backbone.in_int8())
    )
    centre = exact.mean(1, keepdim=True)
    errors = [_error(*pair) for pair in zip(rounded - centre, exact - centre, strict=True)]
    is_close = sum(errors) / len(errors) <= INT8_TOLERANCE
    if not is_close:
        with backbone.lock:
            backbone.int8_layers.forget()
    return is_close


@_probe
def find_post_attention(backbone: Backbone) -> list[nn.Module]:
    """Return, for each block, the child whose input is the residual stream between attention and the MLP.

    Its name varies, so we transplant each child's input at the last token from one prompt to another. Only at the
    right child does that make the block's output there the donor's.
    """
    donor = _tokens(backbone, 8, seed=0)
    host = _tokens(backbone, 8, seed=1)
    blocks = backbone.blocks
    children = [dict(block.named_children()) for block in blocks]
    donated = _last_token_states(backbone, donor, [child for named in children for child in named.values()], {})
    least_errors = [_tolerance(backbone) / TRANSPLANT_STRICTNESS] * len(blocks)
    found: dict[int, nn.Module] = {}
    for name in dict.fromkeys(name for named in children for name in named):
        # One pass tries the child of this name in every block where its input has the residual stream's shape.
        sites = {layer: named[name] for layer, named in enumerate(children) if named.get(name) in donated}
        sites = {layer: site for layer, site in sites.items() if donated[site].shape == donated[blocks[layer]].shape}
        states = _last_token_states(backbone, host, [], {site: donated[site] for site in sites.values()})
        for layer, site in sites.items():
            added_in_host = states[blocks[layer]] - donated[site]
            added_in_donor = donated[blocks[layer]] - donated[site]
            error = _error(added_in_host, added_in_donor)
            if error < least_errors[layer]:
                least_errors[layer] = error
                found[layer] = site
    if len(found) < len(blocks):
        raise ValueError(
            f"site='post_attention' does not exist in {type(backbone.base).__name__}: its blocks have no point "
            "between attention and the MLP where the residual stream can be written. Use site='block'."
        )
    return [found[layer] for layer in range(len(blocks))]


def _last_token_states(
    backbone: Backbone, tokens: Tokens, watched: Sequence[nn.Module], transplants: dict[nn.Module, Tensor]
) -> dict[nn.Module | None, Tensor]:
    """Return every block's output and the watched modules' inputs, with `transplants` written into inputs."""
    states: dict[nn.Module | None, Tensor] = {}

    def record(module: nn.Module, hidden: Any) -> None:
        if isinstance(hidden, Tensor) and hidden.is_floating_point() and hidden.shape[-2:-1] == (len(tokens),):
            states[module] = hidden[..., -1, :].flatten().to(torch.float32, copy=True)

    def transplant(state: Tensor, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        args[0][..., -1, :] = state.view_as(args[0][..., -1, :])

    def before_watched(module: nn.Module, args: tuple[Any, ...]) -> None:
        if args:
            record(module, args[0])

    def after_block(block: nn.Module, args: Any, output: Any) -> None:
        record(block, output if isinstance(output, Tensor) else output[0])

    with backbone.borrowed(), ExitStack() as hooks:
        for block in backbone.blocks:
            hooks.enter_context(block.register_forward_hook(after_block))
        for module in watched:
            hooks.enter_context(module.register_forward_pre_hook(before_watched))
        for module, state in transplants.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(transplant, state)))
        input_ids = torch.tensor([tokens], device=backbone.device)
        backbone.forward(input_ids, torch.ones_like(input_ids))
    return states
