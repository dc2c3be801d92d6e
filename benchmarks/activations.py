"""Count the memory of one step of the stock `lora` config on SmolLM2-360M, with no GPU and no download.

The LM has all 32 layers, but its tensors are torch's fake CPU tensors, which have shapes and no values. The library's
own forward passes run on them, split as on a device with memory to spare. The count is what autograd saves in the
largest pass, plus the weights, their gradients and AdamW's state. It leaves out short-lived tensors, the allocator's
gaps, the sentence encoder and the driver. The attention kernel is the CPU's, which saves no matrix of scores.
"""

import argparse
import random
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import yaml
from peft import LoraConfig, get_peft_model
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import Parameter
from transformers import AutoModelForCausalLM, LlamaConfig

from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.task.kinds import KINDS
from batchicl.train.through_lm import passes
from batchicl.train.through_lm.objectives import MAX_CHARACTERS, AnswerLoss, LabelLoss, Objective
from batchicl.train.through_lm.row_batches import training_batches
from batchicl.wrappers.model.activations import ActivationCount
from batchicl.wrappers.model.backbone import ACCELERATOR_BATCH_TOKENS, Backbone

ROOT = Path(__file__).parents[1]
synthetic = runpy.run_path(str(ROOT / "benchmarks/speed/synthetic.py"))
# These are the settings of SmolLM2-360M that bear on its memory.
DEFAULT_LM = {
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "vocab_size": 49_152,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
# A step is that of a file with this many rows, whose lengths repeat those of a few rows that are really tokenised.
FILE_ROWS = 10_000
TOKENISED_ROWS = 4
# Beside a trained weight there are its gradient, AdamW's two moments, the sum over the passes, and two passes' parts.
COPIES_OF_TRAINED_WEIGHT = 6
# With the template's tokens, a text of this many made-up words makes a row of 100 tokens.
WORDS_IN_USUAL_ROW = 96
GB = 1e9


def words(count: int, seed: int) -> str:
    """Return a text of made-up words, each of which is one token."""
    return " ".join(random.Random(seed).choices(synthetic["WORDS"], k=count))


def ideographs(seed: int) -> str:
    """Return a text of characters that take three tokens each, which training cuts to half of the LM's window."""
    return "".join(map(chr, random.Random(seed).choices(range(0x4E00, 0x9FFF), k=MAX_CHARACTERS)))


# Each case has a kind of task, and a function from a row's number to its text.
CASES: dict[str, tuple[str, Callable[[int], str]]] = {
    "labels, 100 tokens": ("classification", partial(words, WORDS_IN_USUAL_ROW)),
    "labels, 4,000 characters of words": ("classification", partial(words, MAX_CHARACTERS)),
    "labels, 4,000 ideographs": ("classification", ideographs),
    "generation, 100 tokens and two examples": ("generation", partial(words, WORDS_IN_USUAL_ROW)),
}


def objective_for(kind: str, text: Callable[[int], str]) -> Objective:
    """Tokenise a few rows. Building an objective needs real numbers, so it takes a tiny LM of the same window."""
    texts = [{"text": text(row)[:MAX_CHARACTERS]} for row in range(TOKENISED_ROWS)]
    labels = [words(1 if kind == "classification" else 20, row % 2) for row in range(TOKENISED_ROWS)]
    task = TaskData("rows", KINDS[kind], None, None, Rows(texts, labels), Rows([], []))
    engine = synthetic["model"]("tiny", "float32", torch.device("cpu")).engine
    with torch.no_grad():
        objective = LabelLoss(engine, task, {}) if kind == "classification" else AnswerLoss(engine, task)
        objective.summed_loss([0])  # This runs the trials of the routes.
    return objective


def default_lm(dtype: torch.dtype, **changes: Any) -> Any:
    """Build a random LM with the shape of the default one."""
    config = LlamaConfig(**DEFAULT_LM | changes, bos_token_id=0, eos_token_id=0)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def fake_backbone(dtype: torch.dtype, fake_tensors: FakeTensorMode) -> Backbone:
    """Build the default LM with the adapter of the config `lora`, out of fake tensors, and with a GPU's batch size."""
    settings = yaml.safe_load((ROOT / "configs/lora.yaml").read_bytes())["model"]["init_args"]
    with torch.device("meta"):  # PEFT cannot work on fake tensors, so they take the place of meta ones afterwards.
        lm = get_peft_model(default_lm(dtype), LoraConfig(task_type="CAUSAL_LM", **settings["lora"]))
    with fake_tensors:
        for module in lm.modules():
            for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                fake = torch.empty(tensor.shape, dtype=tensor.dtype)
                setattr(module, name, Parameter(fake, tensor.requires_grad) if isinstance(tensor, Parameter) else fake)
    lm.get_output_embeddings().weight = lm.get_input_embeddings().weight
    return Backbone(lm, batch_tokens=ACCELERATOR_BATCH_TOKENS)


def forward(objective: Objective, rows: list[int]) -> bool:
    """Run the rows forward in the precision that training uses."""
    dtype = objective.backbone.dtype
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        return objective.summed_loss(rows).requires_grad


def unsplit_bytes(objective: Objective, rows: list[int]) -> int:
    """Count the activations of a step that holds them all until one backward pass."""
    count = ActivationCount(objective.backbone.model)
    with count:
        forward(objective, rows)
    return count.bytes


def split_bytes(objective: Objective, rows: list[int]) -> tuple[float, str]:
    """Count the activations of the largest pass of a split step, and describe the passes."""
    counts: list[ActivationCount] = []

    def recorded(*arguments: Any) -> ActivationCount:
        counts.append(ActivationCount(*arguments))
        return counts[-1]

    splitter = passes.Splitter()
    with patch.object(passes, "ActivationCount", recorded):
        done = list(splitter.run(objective, rows, lambda part: (forward(objective, part), part, counts[-1])))
    largest = max(count.bytes for count in counts)  # Passes that were cut short count too.
    _, part, count = max(done, key=lambda result: result[2].bytes)
    if max(objective.pass_tokens[row] for row in part) < splitter.checkpointed_from:
        return largest, str(len(done))
    one_block_again = unsplit_bytes(objective, part) / len(objective.backbone.blocks)
    return max(largest, count.bytes + one_block_again), f"{len(done)}, checkpointed"


def fixed_bytes(backbone: Backbone) -> int:
    """Count the weights, and what training keeps for each trained one."""
    weights = list(backbone.model.parameters())
    trained = sum(weight.nbytes for weight in weights if weight.requires_grad)
    return sum(weight.nbytes for weight in weights) + COPIES_OF_TRAINED_WEIGHT * trained


def main(cases: list[str], dtypes: list[str]) -> None:
    """Print a table with a line for each case and dtype."""
    fake_tensors = FakeTensorMode(allow_non_fake_inputs=True)
    backbones = {dtype: fake_backbone(getattr(torch, dtype), fake_tensors) for dtype in dtypes}
    print("| rows | dtype | tokens in a step | passes | weights and state, GB | unsplit, GB | split, GB |")
    print("|---|---|---|---|---|---|---|")
    for case in cases:
        objective = objective_for(*CASES[case])
        lengths = objective.tokens * (FILE_ROWS // TOKENISED_ROWS)
        step = training_batches(lengths, "cuda", ranks=1, seed=0, steps=None, rows_per_step=None)[1]
        rows = [row % TOKENISED_ROWS for row in step.rows]
        tokens = sum(objective.tokens[row] for row in rows)
        for dtype, backbone in backbones.items():
            objective.bound.lm.engine.backbone = backbone
            with fake_tensors:
                unsplit = unsplit_bytes(objective, rows)
                split, described = split_bytes(objective, rows)
            fixed = fixed_bytes(backbone)
            sizes = [f"{size / GB:.1f}" for size in (fixed, fixed + unsplit, fixed + split)]
            print("|", " | ".join([case, dtype, f"{tokens:,}", described, *sizes]), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--dtypes", nargs="+", choices=["float32", "bfloat16"], default=["float32", "bfloat16"])
    flags = parser.parse_args()
    main(flags.cases, flags.dtypes)
