"""The commands that look at a save's aggregator before they load an LM hand on --trust-remote-code."""

import pytest
from tiny import coded

from batchicl import AutoBatchICL, lm_model
from batchicl.app.cli.main import main

COMMANDS = [
    "predict --input rows.csv --output out.csv",
    "fit --rename-class login=access --save renamed",
    "score rows.csv",
]


@pytest.mark.parametrize("is_trusted", [False, True])
@pytest.mark.parametrize("command", COMMANDS)
def test_every_look_at_a_saved_aggregator_gets_the_flag(command, is_trusted, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    AutoBatchICL.from_pretrained(model_folder, progress=False).fit(*coded(6)).save_pretrained("saved")
    rows = map(",".join, zip(*coded(6, start=50), strict=True))
    (tmp_path / "rows.csv").write_text("\n".join(["text,label", *rows]))
    restore = lm_model.restore_aggregator
    given = []

    def noting(saved, trust_remote_code=False):
        given.append(trust_remote_code)
        return restore(saved, trust_remote_code)

    monkeypatch.setattr(lm_model, "restore_aggregator", noting)
    assert main([*command.split(), "--model=saved", "--quiet", *["--trust-remote-code"] * is_trusted]) == 0
    assert len(given) >= 2 and set(given) == {is_trusted}
