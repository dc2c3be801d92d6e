"""A random Llama and tasks of made-up words, shaped like the real ones, for a machine that can download nothing."""

import random
import string

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from batchicl import AutoBatchICL
from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.task.kinds import KINDS
from batchicl.wrappers.model.loading import best_device, best_dtype

# The tokenizer has at most this many tokens, which is enough to give each made-up word one of its own.
TOKENIZER_SIZE = 4096
# A task has more test rows than any scenario asks for by default.
TEST_ROWS = 4096
# Each size gives these settings of a Llama. The three large ones have the shapes of Llama 3's models.
SETTINGS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SIZES = {
    "tiny": (32, 64, 4, 4, 2, 4096),
    "wide": (960, 64, 1, 15, 5, 4096),
    "1b": (2048, 8192, 16, 32, 8, 128_256),
    "3b": (3072, 8192, 28, 24, 8, 128_256),
    "8b": (4096, 14336, 32, 32, 8, 128_256),
}
# Each task has a number of classes (0 for generation), and a mean number of words in a text.
SHAPES = {"sst2": (2, 22), "agnews": (4, 50), "trec": (6, 11), "banking77": (77, 13), "wmt_fr_en": (0, 36)}
WORDS = ["".join(random.Random(seed).choices(string.ascii_lowercase, k=4)) for seed in range(500)]


def model(size: str, dtype: str, device: torch.device | None = None) -> AutoBatchICL:
    """Return a model around a Llama of one of the `SIZES`, with random weights."""
    tokenizer = _tokenizer()
    shape = dict(zip(SETTINGS, SIZES[size], strict=True))
    config = LlamaConfig(**shape, max_position_embeddings=8192, bos_token_id=0, eos_token_id=0)
    device = device or best_device()
    torch_dtype = best_dtype(device) if dtype == "auto" else getattr(torch, dtype)
    torch.manual_seed(0)
    with device:
        lm = AutoModelForCausalLM.from_config(config, dtype=torch_dtype).eval()
    return AutoBatchICL(lm, tokenizer, progress=False)


def _tokenizer() -> PreTrainedTokenizerFast:
    """Train a byte-level tokenizer on the made-up words and the default wording of prompts."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENIZER_SIZE, special_tokens=["<eos>"], initial_alphabet=alphabet, show_progress=False
    )
    frame = "Classify the text. Give the answer for the text. Options:\n\nText:\nLabel:\nAnswer: "
    tokenizer.train_from_iterator([frame + " ".join(WORDS)], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")


def task(name: str, train: int = 1200) -> TaskData:
    """Return a task of made-up words, with the classes and text lengths of the named real task."""
    classes, length = SHAPES[name]
    chance = random.Random(name)

    def text() -> str:
        return " ".join(chance.choices(WORDS, k=chance.randint(length // 2, 3 * length // 2)))

    def rows(count: int) -> Rows:
        labels = [WORDS[row % classes] if classes else text() for row in range(count)]
        return Rows([{"text": text()} for _ in labels], labels)

    kind = KINDS["classification" if classes else "generation"]
    return TaskData(name, kind, None, None, rows(train), rows(TEST_ROWS))
