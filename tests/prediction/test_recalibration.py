"""When a calibrated model changes, its threshold is set again from the calibration rows, or it refuses to answer."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from tiny import coded, tiny_model, tiny_tokenizer, with_lora, words, wrap

from batchicl import AutoBatchICL
from batchicl.app.cli.main import main
from batchicl.utils.hashing import row_digest

TEXTS, LABELS = coded(9)
ROWS = coded(40, start=100)[0] + [words(f"noise {n}", 3) for n in range(12)]
TRUTH = coded(40)[1] + [None] * 12
FORMAT_2 = Path(__file__).parents[1] / "format_2"
CHAT = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}<|turn|>assistant\n"

pytestmark = pytest.mark.filterwarnings("ignore:Fitting again", "ignore:These .* rows cannot show", "ignore:This CPU")


def threshold(model):
    return model.predictor_.abstention_threshold().threshold


def calibrated(model):
    model.calibrate(ROWS, TRUTH, 0.8)
    return model


def checked_threshold(model):
    """Return the model's threshold, after checking that a fresh calibration gives the same."""
    kept = threshold(model)
    assert kept == pytest.approx(threshold(calibrated(model)), abs=1e-6)
    return kept


@pytest.fixture
def saved(tmp_path, encoder_folder):
    tiny_model().save_pretrained(tmp_path / "base")
    tiny_tokenizer(chat_template=CHAT).save_pretrained(tmp_path / "base")
    encoder = shutil.copytree(encoder_folder, tmp_path / "encoder")
    model = calibrated(
        AutoBatchICL.from_pretrained(tmp_path / "base", dtype="float32", encoder=encoder).fit(TEXTS, LABELS)
    )
    model.save_pretrained(tmp_path / "saved", include_state=False)
    return tmp_path / "saved", threshold(model)


def retrain_the_middle(folder):
    lm = tiny_model()
    lm.model.layers[1].mlp.down_proj.weight.data.mul_(-1)
    lm.save_pretrained(folder.with_name("base"))


def retrain_the_encoder(folder):
    from transformers import BertModel

    encoder = BertModel.from_pretrained(folder.with_name("encoder"))
    encoder.embeddings.word_embeddings.weight.data = encoder.embeddings.word_embeddings.weight.data.roll(1, 0)
    encoder.save_pretrained(folder.with_name("encoder"))


def edit_the_instruction(folder):
    path = folder / "batchicl_config.json"
    path.write_text(path.read_text().replace("Classify the text.", "Sort it."))


@pytest.mark.parametrize(
    "change",
    [
        retrain_the_middle,
        retrain_the_encoder,
        edit_the_instruction,
        {"dtype": "bfloat16"},
        {"chat": True},
        {"aggregator": "bayes"},
    ],
    ids=lambda change: getattr(change, "__name__", str(change)),
)
@pytest.mark.slow
def test_loading_another_model_sets_the_threshold_again(saved, change):
    folder, before = saved
    options = {}
    if isinstance(change, dict):
        options = change
    else:
        change(folder)
    assert checked_threshold(AutoBatchICL.from_pretrained(folder, **options)) != before


def test_an_unchanged_model_reads_no_calibration_row_again(saved, inputs_of):
    model = AutoBatchICL.from_pretrained(saved[0])
    with inputs_of(model.lm) as calls:
        assert threshold(model) == saved[1]
    assert not calls


@pytest.mark.parametrize("name", ["batchicl_examples.json", "adapter_config.json"])
def test_an_edited_file_is_refused_but_other_line_ends_are_not(name, tmp_path, model_folder):
    calibrated(wrap(with_lora(tiny_model()), "reader").fit(TEXTS, LABELS)).save_pretrained(tmp_path)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content.replace(b"\n", b"\r\n"))
    assert AutoBatchICL.from_pretrained(tmp_path, base_model=model_folder).predict(ROWS[:1]) == TRUTH[:1]
    (tmp_path / name).write_bytes(content.replace(b'"login"', b'"billing"', 1).replace(b'alpha": 8', b'alpha": 80'))
    with pytest.raises(ValueError, match=f"{name} .* was edited"):
        AutoBatchICL.from_pretrained(tmp_path, base_model=model_folder)


def test_corrections_keep_the_guarantee_through_a_save_and_the_command(saved, tmp_path):
    model = AutoBatchICL.from_pretrained(saved[0]).add_examples(["my parcel is late"], ["shipping"])
    model.save_pretrained(tmp_path / "corrected")
    expected = model.predict(ROWS, abstain=True).tolist()
    assert checked_threshold(model) != saved[1] and None in expected
    assert checked_threshold(model.remove_examples([0])) != checked_threshold(model.fit(*coded(6)))
    pd.DataFrame({"text": ROWS}).to_csv(tmp_path / "in.csv", index=False)
    files = [f"--input={tmp_path}/in.csv", f"--output={tmp_path}/out.jsonl"]
    assert main(["predict", f"--model={tmp_path}/corrected", *files]) == 0
    assert [json.loads(line)["prediction"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == expected


def test_with_too_few_rows_left_to_recalibrate_everything_refuses(saved, tmp_path, capsys):
    model = AutoBatchICL.from_pretrained(saved[0])
    model.calibrate(ROWS[:12], TRUTH[:12], 0.8)
    model.add_examples(ROWS[:6], TRUTH[:6]).save_pretrained(tmp_path / "void")
    for each in (model, AutoBatchICL.from_pretrained(tmp_path / "void")):
        with pytest.raises(ValueError, match=r"only 6 of its calibration rows are new .* Call calibrate"):
            each.predict(ROWS, abstain=True)
    pd.DataFrame({"text": TEXTS[:4], "label": ["a", "b"] * 2}).to_csv(tmp_path / "in.csv", index=False)
    files = [f"--input={tmp_path}/in.csv", f"--output={tmp_path}/out.csv"]
    for command in (
        ["predict", f"--model={tmp_path}/void", *files],
        ["predict", f"--model={saved[0]}", f"--examples={tmp_path}/in.csv", *files],
        ["serve", f"--model={tmp_path}/void", "--port=0"],
    ):
        assert main(command) == 2
        assert "--calibration FILE" in capsys.readouterr().err and not (tmp_path / "out.csv").exists()
    assert main(["predict", f"--model={tmp_path}/void", *files, "--no-promise"]) == 0
    assert pd.read_csv(tmp_path / "out.csv").prediction.tolist() == LABELS[:4]


def test_another_task_has_no_calibration_and_an_lm_that_changed_in_place_is_refused():
    model = calibrated(wrap(aggregator="reader").fit(TEXTS, LABELS))
    with torch.no_grad():
        model.lm.model.layers[1].mlp.down_proj.weight.mul_(2)
    with pytest.raises(ValueError, match="changed since fit"):
        model.predict(ROWS, abstain=True)
    with pytest.warns(UserWarning, match="another task"):
        model.fit(TEXTS, LABELS, instruction="Who wrote it?")
    with pytest.raises(ValueError, match="Call calibrate first"):
        model.predict(ROWS, abstain=True)


@pytest.mark.filterwarnings("ignore:Leaving out")
def test_copies_and_rows_that_were_learned_from_are_no_evidence():
    model = wrap(aggregator="reader")
    model.trained_rows = frozenset(row_digest([text]) for text in ROWS[:40])
    model.fit(TEXTS, LABELS, off_topic=ROWS[40:])
    respelled = [form(text) for text in TEXTS for form in (str.upper, "{} ".format, "{}!".format)]
    for texts, labels, left in (
        (["one row"] * 49 + ["One  row"], ["login"] * 50, 1),
        (respelled, [label for label in LABELS for _ in range(3)], 0),
        (ROWS, TRUTH, 0),
    ):
        with pytest.raises(ValueError, match=f"there are {left}\\."):
            model.calibrate(texts, labels, 0.8)
    with pytest.raises(ValueError, match=r"there are 0\."):
        model.fit([f"{text}\nSent by the shop" for text in TEXTS], LABELS).calibrate(TEXTS, LABELS, 0.5)


def test_switching_the_adapter_off_is_a_change():
    model = calibrated(wrap(with_lora(tiny_model()), "reader").fit(TEXTS, LABELS))
    with model.lm.disable_adapter(), pytest.raises(ValueError, match="changed since fit"):
        model.predict(ROWS, abstain=True)
    assert model.predict(ROWS[:1], abstain=True) == TRUTH[:1]


def test_mistakes_that_become_examples_still_count_in_the_calibration():
    texts, labels = coded(40, start=100)
    labels[::4] = ["login" if label == "billing" else "billing" for label in labels[::4]]
    model = wrap(aggregator="reader").fit(*coded(60))
    assert model.calibrate(texts, labels, 0.9) == 0
    assert model.add_examples(texts[::4], labels[::4]).predictor_.abstention_threshold().answered < 0.6
    with pytest.warns(UserWarning, match="Leaving out 10"):
        assert model.calibrate(texts, labels, 0.9) == 1  # which is what the rest alone would suggest


def test_an_empty_text_gets_no_answer_however_low_the_threshold():
    model = wrap(aggregator="reader").fit(TEXTS, LABELS)
    model.calibrate(ROWS, TRUTH, 0.3)
    assert model.predict(["", "  ", ROWS[0]], abstain=True).tolist() == [None, None, TRUTH[0]]


def test_a_format_2_calibration_has_no_rows_so_it_holds_only_while_nothing_changes(tmp_path):
    def load(folder, **options):
        return AutoBatchICL.from_pretrained(folder, base_model=FORMAT_2.with_name("format_1") / "base", **options)

    load(FORMAT_2 / "trained").save_pretrained(tmp_path)
    assert threshold(load(tmp_path)) == 0.346947379296623
    for changed in (load(FORMAT_2 / "trained", dtype="bfloat16"), load(tmp_path).add_examples(["hm"], ["login"])):
        with pytest.raises(ValueError, match="its rows were not kept"):
            changed.predict(ROWS, abstain=True)
