"""When the default sentence encoder is downloaded and used, and when it is not."""

import json

import numpy as np
import pytest
from tiny import coded, wrap

from batchicl.options import DEFAULT_ENCODER, ENCODER_REVISION

SCRIPT = """
import json, shutil
import numpy as np
from huggingface_hub import constants
from tiny import words
from batchicl import AutoBatchICL

texts, labels, new = [words(n, 3) for n in range(16)], [f"class {n // 2}" for n in range(16)], [words(99, 3)]


def answers(count=16, name="me/lm", **options):
    model = AutoBatchICL.from_pretrained(name, **options).fit(texts[:count], labels[:count], list_labels=False)
    return model, model.predict_proba(new)


few, _ = answers(14)  # which is all that runs online
assert np.array_equal(few.predict_proba(new), answers(14, encoder=False, local_files_only=True)[1])
many, offline = answers(local_files_only=True)
assert np.array_equal(offline, answers()[1])
without = answers(encoder=False)[1]
assert not np.allclose(offline, without, atol=1e-3) and np.array_equal(offline, answers(aggregator="reader")[1])
few.save_pretrained("few"), many.save_pretrained("many")
assert np.allclose(AutoBatchICL.from_pretrained("many").predict_proba(new), offline, atol=1e-5)
grown = AutoBatchICL.from_pretrained("few").add_examples(texts[14:], labels[14:], new_classes=labels)
assert np.allclose(grown.predict_proba(new), offline, atol=1e-4)

from batchicl.options import DEFAULT_ENCODER
pairs = [{"first": text, "second": words(n + 20, 3)} for n, text in enumerate(texts[:5])]
default, named, none = (
    AutoBatchICL.from_pretrained("me/lm", encoder=encoder).fit(pairs[:4], labels[:4]).predict_proba(pairs[4:])
    for encoder in (None, DEFAULT_ENCODER, False)
)
assert np.array_equal(default, named) and not np.allclose(default, none, atol=1e-3)

import pandas as pd
from batchicl.train import train
rows = {"text": [f"{text} {n}" for n in range(3) for text in texts], "label": labels * 3}
pd.DataFrame(rows).to_csv("rows.csv", index=False)
for config in ("lora", "finetune"):
    flags = ["--data.file=rows.csv", "--model.base_model=me/lm", "--trainer.max_epochs=1", "--data.episodes=2"]
    assert "MiniLM" in (train(["--config", config, *flags]) / "batchicl_config.json").read_text()

shutil.rmtree(f"{constants.HF_HUB_CACHE}/models--sentence-transformers--all-MiniLM-L6-v2")
answers(14, local_files_only=True)
try:
    answers(local_files_only=True)
except OSError as error:
    print(error)
"""


@pytest.mark.slow
def test_many_classes_get_the_encoder_whatever_is_cached(hub, model_folder, encoder_folder, tmp_path):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(str(encoder_folder)).save(str(tmp_path / "encoder"), create_model_card=False)
    hub.serve_folder("me/lm", model_folder)
    hub.serve_folder(DEFAULT_ENCODER, tmp_path / "encoder")
    hub.history[DEFAULT_ENCODER] = {ENCODER_REVISION: hub.files(DEFAULT_ENCODER)}
    result = hub.python(SCRIPT, tmp_path)
    assert "encoder=False" in result.stdout and result.stderr.count(f"Downloading {DEFAULT_ENCODER}") == 1
    few, many = (json.loads((tmp_path / name / "batchicl_config.json").read_text()) for name in ("few", "many"))
    assert few["encoder"] is None
    assert (many["encoder"]["name"], many["encoder"]["revision"]) == (DEFAULT_ENCODER, ENCODER_REVISION)


def test_an_encoder_that_does_not_know_the_script_is_not_used(encoder_folder):
    texts, labels = ["พัสดุยังมาไม่ถึง", "ขอคืนเงิน", "ลืมรหัสผ่าน", "ส่งของช้า 2"], ["a", "b"] * 2
    model, without = wrap(aggregator="reader", encoder=encoder_folder), wrap(aggregator="reader")
    with pytest.warns(UserWarning, match="does not know the examples' script"):
        assert np.array_equal(*(each.fit(texts, labels).in_scope(["ฝนตก"]) for each in (model, without)))
    assert not np.array_equal(*(each.fit(*coded(6)).in_scope(["rain"]) for each in (model, without)))
