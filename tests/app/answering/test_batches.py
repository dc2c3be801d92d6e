import os
import subprocess
import sys
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pytest
from tiny import coded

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
