"""The slower part that a student may have: a fine-tuned sentence encoder, run by ONNX Runtime."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tokenizers import Encoding, Tokenizer

from batchicl.app.teaching.linear import MAX_CHARACTERS
from batchicl.task.template import Fields


class EncoderModel:
    """A fine-tuned encoder, which gives logits for texts.

    `graph` is an ONNX model in int8, from one text's `ids` and `types` [1, tokens] to its logits [1, classes].
    """

    def __init__(self, graph: bytes, tokenizer: Tokenizer) -> None:
        import onnxruntime

        self.graph = graph
        self.tokenizer = tokenizer
        onnxruntime.disable_telemetry_events()  # for a process that imported it before batchicl
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])

    def __reduce__(self) -> tuple[type, tuple[bytes, Tokenizer]]:
        return type(self), (self.graph, self.tokenizer)  # a session cannot be copied

    def __call__(self, texts: Sequence[Fields]) -> np.ndarray:
        """Return logits [texts, classes]. Each text runs alone, since int8 scales a batch as a whole."""
        with ThreadPoolExecutor(count_threads()) as pool:
            return np.concatenate(list(pool.map(self._logits, encode(texts, self.tokenizer))))

    def _logits(self, tokens: Encoding) -> np.ndarray:
        inputs = {"ids": np.array([tokens.ids], np.int64), "types": np.array([tokens.type_ids], np.int64)}
        return self._session.run(None, inputs)[0]


def count_threads() -> int:
    """Return the number of threads that OMP_NUM_THREADS sets, or else the number of cores."""
    from joblib import cpu_count  # which heeds a container's limits

    # The variable may list a number for each level of nesting.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdigit() and int(outermost) > 0:
        return int(outermost)
    return cpu_count()


def encode(texts: Sequence[Fields], tokenizer: Tokenizer) -> list[Encoding]:
    """Tokenise texts for the encoder. Any fields after the first are joined into the second text of a pair."""
    tokenizer.encode_special_tokens = True  # a "[SEP]" in a text stays text, and no copy of a tokenizer keeps this
    inputs: list[str | tuple[str, str]] = []
    for text in texts:
        first, *others = [value[:MAX_CHARACTERS] for value in text]
        inputs.append((first, "\n".join(others)) if others else first)
    return tokenizer.encode_batch(inputs)
