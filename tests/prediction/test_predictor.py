"""The rules, the jobs and the server take any predictor."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tfidf
from numpy.testing import assert_allclose
from tfidf import LABELS, TEXTS, TfidfPredictor

from batchicl.prediction.calibration import CalibrationSet
from batchicl.utils import extras


def labels_of(predictor, texts, **options):
    return list(predictor.predict(texts, **options).labels(predictor.task.class_array()))


def test_a_job_and_the_server_run_without_an_lm(tmp_path):
    (tmp_path / "in.csv").write_text("text\nan invoice\na new password\n")
    command = [sys.executable, tfidf.__file__, tmp_path / "in.csv", tmp_path / "out.jsonl"]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    written = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))

    assert [row.pop("text") for row in written] == ["an invoice", "a new password"]
    assert [row["prediction"] for row in written] == ["billing", "login"]
    assert result == {"served": written, "imported": []}


def test_a_prior_multiplies_the_odds():
    plain, skewed = (
        TfidfPredictor(prior=prior).predict(["invoice"]).probabilities[0]
        for prior in (None, {"billing": 1, "login": 9})
    )
    assert_allclose(skewed[1] / skewed[0], 9 * plain[1] / plain[0])


def test_a_correction_holds():
    predictor = TfidfPredictor([*TEXTS, "invoice"], [*LABELS, "login"])
    assert predictor.predict(["invoice"]).probabilities[0, 1] >= 0.99 > predictor.predict(["invoice?"]).confidence[0]


def test_a_quoted_reply_does_not_decide():
    text = "My invoice is too high.\n\nOn Monday, Ana wrote:\n> reset the password please, my password fails"
    predictor = TfidfPredictor()
    assert predictor.score([(text,)]).logits.argmax() == 1
    assert labels_of(predictor, [text]) == ["billing"]


def test_it_abstains_under_a_calibrated_threshold():
    predictor, texts = TfidfPredictor(), [f"{word} {n}" for word in ("invoice", "hello") for n in range(100, 140)]
    calibration = CalibrationSet.read(predictor.task, texts, np.repeat(["billing", None], 40), 0.9, ())
    assert labels_of(predictor.with_calibration(calibration), ["invoice", "hello"], abstain=True) == ["billing", None]


def test_importing_and_help_load_no_heavy_library():
    code = """
import contextlib, sys
from batchicl.app.cli.main import COMMANDS, main
for command in [[], *([name] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
sys.exit(", ".join({"torch", "transformers"} & set(sys.modules)) or 0)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "") and "--examples" in result.stdout


@pytest.mark.parametrize(
    ("extra", "code"),
    [
        ("train", "importlib.reload(importlib.import_module('batchicl.train'))"),
        ("plots", "importlib.import_module('batchicl.utils.drawing').check('plot.png')"),
        ("datasets", "importlib.import_module('batchicl.data.reading').read_table('.')"),
    ],
)
def test_a_missing_extra_names_its_install_command(extra, code, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=rf"pip install 'batchicl\[{extra}\]'"):
        exec(code, {"importlib": __import__("importlib")})
