"""The reader's rate beside a dedicated inference engine's, and beside the limit that the matrix products set.

This needs CTranslate2, from benchmarks/peers-requirements.txt.
"""

from pathlib import Path

import torch
from scenarios import fitted, own_tokens, start
from timing import Bench

from batchicl import AutoBatchICL
from batchicl.wrappers.model import int8

# The peer reads this many rows of this many tokens at once. It has no examples to attend to, and no padding.
PEER_ROWS = 16
PEER_TOKENS = 32
# The peer's converted weights are kept here, since converting them takes a minute.
CONVERTED = Path("runs/ctranslate2")


def engines(bench: Bench) -> None:
    """Print the query tokens a second of the default reader and of the exact one, as shares of the peer and limit."""
    task, examples, queries = start(bench, "sst2", "beside an inference engine", 32)
    name = bench.model.lm.name_or_path
    _, default = fitted(bench, "default", "reader", task, examples)
    exact = AutoBatchICL.from_pretrained(name, dtype=bench.model.lm.dtype, device="cpu", progress=False)
    exact.fit(examples.texts, examples.labels, **task.fit_options)
    _, alone = fitted(bench, "zero_shot", "reader:zero_shot", task, examples)
    few = queries[: max(1, len(queries) // 8)]
    peer_rows = [None] * PEER_ROWS
    ours = {
        "default reader": (default.predict, queries),
        "reader with no examples in its context": (alone.predict, queries),
        "exact reader": (exact.predict, queries[: len(queries) // 2]),
        "default reader, one query a call": (lambda texts: [default.predict([text]) for text in texts], few),
        "exact reader, one query a call": (lambda texts: [exact.predict([text]) for text in texts], few),
    }
    others = {"CTranslate2": (_ctranslate2(bench), peer_rows), "bare products": (_bare_products(bench), peer_rows)}
    for model in (default, alone, exact):  # the first answer also prepares the choice of passages
        model.predict(queries[:8])
    seconds, _ = bench.race(ours | others)

    rates = {name: own_tokens(default, texts).mean() / seconds[name] for name, (_, texts) in ours.items()}
    rates |= {name: PEER_TOKENS / seconds[name] for name in others}
    for name, rate in rates.items():
        shares = ", ".join(f"{rate / rates[other]:.2f} of {other}" for other in others)
        print(f"  => {name}: {rate:.0f} tokens a second, {shares}")


def _ctranslate2(bench: Bench):
    """Return work that runs the peer in int8 up to each row's next token, so that it computes one row of logits."""
    import ctranslate2

    name = bench.model.lm.name_or_path
    folder = CONVERTED / Path(name).name
    if not folder.exists():
        ctranslate2.converters.TransformersConverter(name).convert(str(folder), quantization="int8")
    generator = ctranslate2.Generator(str(folder), compute_type="int8", intra_threads=torch.get_num_threads())
    ids = torch.randint(len(bench.model.tokenizer), (PEER_ROWS, PEER_TOKENS), generator=torch.manual_seed(0))
    rows = [bench.model.tokenizer.convert_ids_to_tokens(row) for row in ids.tolist()]
    return lambda _: generator.generate_batch(rows, max_length=1, include_prompt_in_result=False)


def _bare_products(bench: Bench):
    """Return work that does all the blocks' int8 products for the peer's tokens, on inputs that are already coded."""
    backbone = bench.model.engine.backbone
    layers = [layer for layer in backbone.blocks[0].modules() if isinstance(layer, torch.nn.Linear)]
    products = [
        (int8.Int8Weight(layer.weight), int8.code(torch.randn(PEER_ROWS * PEER_TOKENS, layer.in_features)).codes)
        for layer in layers
    ]

    def run(_):
        for _ in backbone.blocks:
            for weight, codes in products:
                weight.product(codes, torch.float32)

    return run
