"""Keeps the reader's features on disk, so that a benchmark runs the LM once for each text and set of examples."""

import sqlite3
from contextlib import ExitStack, closing, contextmanager
from unittest.mock import patch

import torch
from safetensors.torch import load, save

from batchicl.aggregators.reader.features import Featuriser
from batchicl.utils.hashing import digest_of
from batchicl.wrappers.engine import FEATURES_VERSION
from batchicl.wrappers.lm import TaskLM


@contextmanager
def cached_latents(path):
    """Within this context, every reader looks up its features in an SQLite file, which processes may share."""
    path.parent.mkdir(parents=True, exist_ok=True)
    run, embed = Featuriser._run, TaskLM.embed

    def look_up(keys, compute):
        """Tensors with a row for each key. `compute` is given the numbers of the rows that the file lacks."""
        found = [database.execute("SELECT value FROM rows WHERE key = ?", [key]).fetchone() for key in keys]
        values = [row and row[0] for row in found]
        if missing := [at for at, value in enumerate(values) if value is None]:
            for at, parts in zip(missing, zip(*compute(missing), strict=True), strict=True):
                values[at] = save({str(number): part.contiguous().clone() for number, part in enumerate(parts)})
            with database:
                database.executemany("REPLACE INTO rows VALUES (?, ?)", [(keys[at], values[at]) for at in missing])
        rows = list(map(load, values))
        return [torch.stack([row[name] for row in rows]) for name in sorted(rows[0])]

    def cached_run(featuriser, lm, queries, exclude):
        backbone = lm.engine.backbone
        context = FEATURES_VERSION, backbone.config.name_or_path, backbone.dtype_name, lm.prompter.frame
        context = digest_of(context, featuriser.key(lm))
        keys = [digest_of(context, query.fields, row) for query, row in zip(queries, exclude.tolist(), strict=True)]
        parts = look_up(keys, lambda rows: run(featuriser, lm, [queries[row] for row in rows], exclude[rows]))
        return [part.to(lm.device) for part in parts]

    def cached_embed(lm, texts):
        if lm.engine.encoder is None:
            return embed(lm, texts)
        keys = [digest_of(lm.engine.encoder.origin.name, text) for text in texts]
        return look_up(keys, lambda rows: [embed(lm, [texts[row] for row in rows])])[0].to(lm.device)

    with closing(sqlite3.connect(path, timeout=600)) as database, ExitStack() as stack:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("CREATE TABLE IF NOT EXISTS rows (key TEXT PRIMARY KEY, value BLOB)")
        stack.enter_context(patch.object(Featuriser, "_run", cached_run))
        stack.enter_context(patch.object(TaskLM, "embed", cached_embed))
        # The examples are then encoded by the first pass that needs them, and most fits need none.
        stack.enter_context(patch.object(TaskLM, "encode", lambda *_: None))
        yield
