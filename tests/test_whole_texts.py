"""A text is read whole, or it has no answer, and the output says why."""

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from numpy.testing import assert_allclose
from tiny import LABELS, QUERIES, TEXTS, words, wrap

from batchicl import AutoBatchICL, BatchICLClassifier, analysis
from batchicl.app.answering.columns import OutputColumns, OutputOptions
from batchicl.app.cli.main import main
from batchicl.app.serving.routes import application

HUGE, PAST_THE_WINDOW = "word " * 20_001, words(0, 300)


@pytest.mark.parametrize(
    ("aggregator", "long", "limit"),
    [("reader", HUGE, "100,000 char"), ("bayes", PAST_THE_WINDOW, "512 pos")],
    ids=["reader", "bayes"],
)
def test_an_overlong_text_gets_no_label_and_an_overlong_example_is_refused(aggregator, long, limit):
    model = wrap(aggregator=aggregator).fit(TEXTS, [len(label) for label in LABELS])
    with pytest.warns(UserWarning, match=rf"1 of 2 texts have no answer \(index 0\).* {limit}"):
        labels, probabilities = model.predict([long, QUERIES[0]]), model.predict_proba([long, QUERIES[0]])
    assert labels.tolist() == [None, *model.predict(QUERIES[:1])] and np.isnan(probabilities[0]).all()
    assert_allclose(probabilities[1:], model.predict_proba(QUERIES[:1]))
    for call in (analysis.uncertainty, analysis.explain, AutoBatchICL.latents):
        with pytest.raises(ValueError, match=r"Leave out texts\[1\]"):
            call(model, ["a", long])
    with pytest.raises(ValueError, match=r"Leave out texts\[0\]"):
        BatchICLClassifier(model).fit(TEXTS, LABELS).predict([long])
    with pytest.raises(ValueError, match=rf"{limit}.* \(index 7\)"):
        model.add_examples([long], [6])


def test_nothing_is_generated_from_part_of_a_text_or_of_an_example():
    model = wrap(aggregator="nearest").fit(TEXTS, LABELS, kind="generation")
    with pytest.warns(UserWarning, match=r"no answer \(index 1\)"):
        assert model.generate(["a", PAST_THE_WINDOW], 3) == [*model.generate(["a"], 3), None]
    with pytest.raises(ValueError, match=r"longer \(index 1\)"):
        model.fit(["a", "b"], ["c", PAST_THE_WINDOW], kind="generation")


def test_a_save_opens_though_an_example_does_not_fit(model_folder, tmp_path):
    AutoBatchICL.from_pretrained(model_folder).fit([*TEXTS, PAST_THE_WINDOW], [*LABELS, "praise"]).save_pretrained(
        tmp_path
    )
    with pytest.warns(UserWarning, match=r"saved examples are cut .*index 7"):
        assert AutoBatchICL.from_pretrained(tmp_path, "bayes").examples_[7].text == PAST_THE_WINDOW


def test_the_command_and_the_server_give_the_reason(model_folder, tmp_path, capsys):
    model = AutoBatchICL.from_pretrained(model_folder).fit(TEXTS, LABELS)
    model.save_pretrained(tmp_path)
    pd.DataFrame({"text": [TEXTS[0], *[HUGE] * 7]}).to_csv(tmp_path / "in.csv", index=False)
    flags = [f"--model={tmp_path}", f"--input={tmp_path}/in.csv", f"--output={tmp_path}/out.csv", "--uncertainty"]
    assert main(["predict", *flags]) == 0
    out = pd.read_csv(tmp_path / "out.csv").fillna("")
    reason = "The text is too long: it has over 100,000 characters."
    assert out[["prediction", "error"]].to_numpy().tolist() == [[LABELS[0], ""], *[["", reason]] * 7]
    assert "7 of them got no answer" in capsys.readouterr().err
    with TestClient(application(OutputColumns(model, OutputOptions()), 8, None)) as client:
        answers = client.post("/predict", json={"texts": [HUGE, TEXTS[0] + "\n"]}).json()["answers"]
    assert answers[0] == {"prediction": None, "confidence": None, "error": reason}
    assert answers[1]["prediction"] == LABELS[0] and "error" not in answers[1]
