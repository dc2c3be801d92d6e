"""`distill` reads label columns that are the levels of a tree, and its student keeps them."""

import pandas as pd
import pytest
from tiny import coded

from batchicl.app.cli.main import main

TEAMS = {"billing": "money", "shipping": "service", "login": "service"}


@pytest.fixture
def batchicl(tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)
    for name, (texts, labels) in {"few": coded(9), "many": coded(90, 100), "gold": coded(30, 500)}.items():
        rows = pd.DataFrame({"text": texts, "team": map(TEAMS.get, labels), "reason": labels})
        rows.to_csv(f"{name}.csv", index=False)
    return lambda flags: main(flags.replace("LM", str(model_folder)).split())


@pytest.mark.parametrize("has_model", [False, True])
def test_the_student_learns_both_columns_and_answers_at_each_level(batchicl, has_model, capsys):
    source = "--model LM --label-column team --label-column reason"
    if has_model:
        assert batchicl(f"fit --examples few.csv {source} --save v1") == 0
        source = "--model v1"
    assert batchicl(f"distill --input many.csv {source} --linear --save student") == 0
    assert "Taking the labels of 90 rows" in capsys.readouterr().err

    assert batchicl("predict --model student --input gold.csv --output out.csv") == 0
    answers = pd.read_csv("out.csv")
    assert (answers.team_prediction == answers.team).all() and (answers.reason_prediction == answers.reason).all()
    assert batchicl("score gold.csv --model student --min-score 0.9") == 0
