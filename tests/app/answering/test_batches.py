import os
import pickle
import subprocess
import sys
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pytest
from datasets.fingerprint import Hasher
from tiny import coded, wrap

from batchicl import AutoBatchICL, BatchPredictor

TEXTS = coded(200, start=500)[0]
ON_RAY = """
import os, sys, time
import ray
from batchicl import BatchPredictor

# Ray's API server asks the clouds' metadata addresses where it runs, even with usage statistics off.
ray._private.node.Node.start_api_server = lambda self, **options: setattr(self, "_webui_url", None)
ray.init(address="local", num_cpus=4, include_dashboard=False, object_store_memory=2**28)


class Noting(BatchPredictor):
    def __call__(self, batch):
        time.sleep(0.5)  # so that one worker cannot do it all
        return super().__call__(batch).append_column("worker", [[os.getpid()] * len(batch)])


ray.data.DataContext.get_current().wait_for_min_actors_s = 120
for name in ("model", "student"):
    ray.data.read_parquet("in").repartition(10).materialize().map_batches(
        Noting,
        fn_constructor_args=[os.path.abspath(name), "body"],
        batch_format="pyarrow",
        batch_size=20,
        compute=ray.data.ActorPoolStrategy(size=2),
    ).write_parquet(os.path.abspath(f"{name}_out"))
"""


@pytest.fixture
def models(model_folder, tmp_path):
    model = AutoBatchICL.from_pretrained(model_folder, progress=False).fit(*coded(9))
    both = {"model": model, "student": model.distill(coded(60, start=100)[0])}
    for name, each in both.items():
        each.save_pretrained(tmp_path / name)
    return both


def test_every_kind_of_batch_gets_the_answers_of_predict(models, tmp_path):
    batch = {"body": [*TEXTS[:5], None]}
    for name, model in models.items():
        answer, expected = BatchPredictor(tmp_path / name, "body"), [*model.predict(TEXTS[:5]), None]
        assert list(datasets.Dataset.from_dict(batch).map(answer, batched=True)["prediction"]) == expected
        assert answer(pa.table(batch))["prediction"].to_pylist() == expected
        assert list(answer(pd.DataFrame(batch)).prediction[:5]) == expected[:5]
    with pytest.raises(ValueError, match="columns="):
        BatchPredictor(tmp_path / "student")(batch)


def test_a_loaded_model_gives_the_columns_of_its_save(models, tmp_path):
    rows = datasets.Dataset.from_dict({"text": TEXTS[:5]})
    for name, model in models.items():
        live = rows.map(BatchPredictor(model), batched=True).to_pandas()
        pd.testing.assert_frame_equal(live, BatchPredictor(tmp_path / name)(rows.data.table).to_pandas(), atol=1e-3)
    copied = pickle.loads(pickle.dumps(BatchPredictor(models["student"])))
    assert copied({"text": TEXTS[:5]})["prediction"] == list(models["student"].predict(TEXTS[:5]))


def test_a_loaded_model_keeps_its_answers_and_its_key_in_the_cache_of_datasets():
    model = wrap(aggregator="reader").fit(*coded(9))
    before = BatchPredictor(model)
    key = Hasher.hash(before)
    after = BatchPredictor(model.add_examples([TEXTS[0]], ["login"]))
    batch = {"text": TEXTS[:1]}
    assert (before(batch)["prediction"], after(batch)["prediction"]) == (["billing"], ["login"])
    assert key == Hasher.hash(before) != Hasher.hash(after)

    sent = pickle.dumps(before)
    assert len(sent) < 5_000  # so it holds no LM
    with pytest.raises(ValueError, match="save_pretrained"):
        pickle.loads(sent)(batch)


def test_a_loaded_model_must_be_fitted_and_takes_no_loading_options(lm):
    with pytest.raises(ValueError, match="Call fit"):
        BatchPredictor(wrap())
    with pytest.raises(TypeError, match="already loaded"):
        BatchPredictor(wrap().fit(*coded(6)), device="cpu")
    with pytest.raises(TypeError, match="not a LlamaForCausalLM"):
        BatchPredictor(lm)


@pytest.mark.slow
def test_two_ray_workers_give_the_answers_of_one_process(models, tmp_path):
    (tmp_path / "in").mkdir()
    for start in range(0, len(TEXTS), 20):
        rows = range(start, start + 20)
        pd.DataFrame({"id": rows, "body": [TEXTS[row] for row in rows]}).to_parquet(tmp_path / f"in/{start}.parquet")
    # The first of these keeps Ray on loopback.
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", ON_RAY], cwd=tmp_path, env=os.environ | settings, check=True, timeout=400)
    for name, model in models.items():
        found = pd.read_parquet(tmp_path / f"{name}_out").sort_values("id")
        assert list(found.prediction) == list(model.predict(TEXTS)) and found.worker.nunique() == 2


def test_datasets_takes_an_error_that_first_comes_in_a_late_batch():
    student = BatchPredictor(Path(__file__).parents[2] / "format_3/student", "text")
    rows = datasets.Dataset.from_dict({"text": ["a"] * 30 + ["x " * 60_000]})
    answered = rows.map(student, batched=True, batch_size=10, writer_batch_size=10)
    assert answered[0]["error"] is None and "too long" in answered[30]["error"]
