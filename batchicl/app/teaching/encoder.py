"""The slower part that a student may have: a fine-tuned sentence encoder, run by ONNX Runtime."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tokenizers import Encoding, Tokenizer

from batchicl.app.teaching.linear import MAX_CHARACTERS
from batchicl.task.template import Fields


class EncoderModel:
    """`graph` is an ONNX model in int8, from one text's `ids` and `types` [1, tokens] to its logits [1, classes]."""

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
        """[texts, classes] Each text runs alone, since int8 scales a batch as a whole."""
        with ThreadPoolExecutor(count_threads()) as pool:
            return np.concatenate(list(pool.map(self._logits, encode(texts, self.tokenizer))))

    def _logits(self, tokens: Encoding) -> np.ndarray:
        inputs = {"ids": np.array([tokens.ids], np.int64), "types": np.array([tokens.type_ids], np.int64)}
        return self._session.run(None, inputs)[0]


def count_threads() -> int:
    """OpenMP's variable may list a number for each level of nesting. joblib heeds a container's limits."""
    from joblib import cpu_count

    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(first) if first.isdigit() and int(first) else cpu_count()


def encode(texts: Sequence[Fields], tokenizer: Tokenizer) -> list[Encoding]:
    """The fields after the first are the second of a pair."""
    tokenizer.encode_special_tokens = True  # a "[SEP]" in a text stays text, and no copy of a tokenizer keeps this
    starts = ([value[:MAX_CHARACTERS] for value in text] for text in texts)
    return tokenizer.encode_batch([(first, "\n".join(rest)) if rest else first for first, *rest in starts])
