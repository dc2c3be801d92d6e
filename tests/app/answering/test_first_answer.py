"""One row with several labels is too little to learn from, and nothing pretends otherwise."""

import json

import pandas as pd
import pytest
from page import open_session
from tiny import coded, wrap

from batchicl.app.cli.main import main
from batchicl.app.labelling.learning import BackgroundLearner


def test_fit_refuses_it_and_saves_nothing(model_folder, tmp_path, capsys):
    (tmp_path / "one.jsonl").write_text(json.dumps({"text": "Charged twice, and it crashed.", "label": ["a", "b"]}))
    assert main(["fit", f"--model={model_folder}", f"--examples={tmp_path}/one.jsonl", f"--save={tmp_path}/model"]) == 2
    assert "at least two examples" in capsys.readouterr().err and not (tmp_path / "model").exists()


def test_a_described_class_is_a_second_example():
    model = wrap(aggregator="auto").fit(["text"], [["a", "b"]], descriptions={"c": "Anything else."})
    assert (model.predict_proba(["new"]) > 0).all()
    with pytest.raises(ValueError, match="at least two examples"):
        model.fit(["text"], [["a", "b"]], descriptions={"a": "The first."})


def test_the_page_waits_for_a_second_answer(tmp_path):
    pd.DataFrame({"text": coded(9)[0]}).to_csv(tmp_path / "in.csv", index=False)
    session, model = open_session(tmp_path, (), kind="multi_label"), wrap(aggregator="auto")
    learner = BackgroundLearner(session, lambda: model, None)
    for labels, status in ((["a", "b"], "starts to learn once"), (["a"], "Learned from 2")):
        session.answer(session.state()["item"]["key"], labels)
        learner._learn(model)
        assert status in session.status
