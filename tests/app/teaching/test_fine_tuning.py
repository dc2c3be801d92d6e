import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from tiny import coded

from batchicl import AutoBatchICL, Student
from batchicl.app.teaching import distillation, fine_tuning, fitting, regression
from batchicl.app.teaching.encoder import encode
from batchicl.utils.location import Location

NEW = coded(30, start=900)[0]


@pytest.fixture
def teacher(model_folder, encoder_folder, monkeypatch):
    model = AutoBatchICL.from_pretrained(model_folder, progress=False).fit(*coded(9))
    model.engine.default_encoder = Location(str(encoder_folder))
    monkeypatch.setattr(distillation, "ENCODER_ANSWERS", 20)
    monkeypatch.setattr(fine_tuning, "LEARNING_RATE", 3e-3)
    monkeypatch.setattr(fine_tuning, "EPOCHS", 12)
    return model


@pytest.mark.parametrize("multilabel", [False, True])
def test_the_exported_graph_gives_what_torch_gives_for_pairs_of_any_length(teacher, monkeypatch, multilabel):
    models, export = [], fine_tuning._export
    monkeypatch.setattr(fine_tuning, "_export", lambda model: models.append(model) or export(model))
    texts = [*zip(NEW, reversed(NEW), strict=True), ("", ""), ("a " * 900, "b")]
    wanted = np.eye(3)[np.arange(len(texts)) % 3]
    taught = regression.TrainingRows.of(texts, wanted)
    encoder = fine_tuning.fine_tuned(*teacher.engine.encoder_for([]).parts(), taught, multilabel, False)
    with torch.no_grad():
        rows = encode(texts, encoder.tokenizer)
        slow = torch.cat([models[0](torch.tensor([row.ids]), torch.tensor([row.type_ids])) for row in rows])
    assert_allclose(softmax(encoder(texts), 1), slow.softmax(1), atol=0.06)
    start = teacher.engine.encoder_for([]).parts()[0]
    assert torch.equal(models[0].body.get_input_embeddings().weight, start.get_input_embeddings().weight)
    assert encode([("a [SEP] b",)], copy.deepcopy(encoder).tokenizer)[0].tokens.count("[SEP]") == 1
    assert (encoder(texts).argmax(1) == wanted.argmax(1)).mean() > 0.7
    assert_array_equal(copy.deepcopy(encoder)(texts[3:5]), encoder(texts)[3:5])


@pytest.mark.slow
def test_it_is_fine_tuned_only_where_the_tables_are_far_behind(teacher, monkeypatch, tmp_path):
    texts = coded(120, start=100)[0]
    assert teacher.distill(texts).predictor_.encoder is None
    monkeypatch.setattr(regression, "SLOPES", (0, 0))  # which silences them
    assert teacher.distill(texts, fine_tune=False).agreement_ < 0.8
    student = teacher.distill(texts)
    assert student.agreement_ > 0.9 and (student.predict(NEW) == teacher.predict(NEW)).mean() > 0.9
    student.add_examples(["qq"], ["login"]).save_pretrained(tmp_path)
    assert_array_equal(Student.from_pretrained(tmp_path).predict_proba(NEW), student.predict_proba(NEW))
    assert (
        str(tmp_path.parent).encode() not in student.predictor_.encoder.graph
        and b".py" not in student.predictor_.encoder.graph
    )
    code = (
        "import sys, batchicl; batchicl.Student.from_pretrained('.').predict(['a']); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_the_lm_is_freed_before_the_encoder_is_tuned_only_if_the_caller_is_done_with_it(teacher, monkeypatch):
    monkeypatch.setattr(distillation, "FAR_BEHIND", 2)
    monkeypatch.setattr(fine_tuning, "EPOCHS", 1)
    weights, fine_tuned = [], fitting.fine_tuned

    def counting(*arguments):
        weights.append(len(list(teacher.lm.model.layers.parameters())))
        return fine_tuned(*arguments)

    monkeypatch.setattr(fitting, "fine_tuned", counting)
    texts = [f"Hello,\n{text}" for text in coded(40, start=100)[0]]  # whose passages the LM must choose beforehand
    kept, freed = (distillation.teach_student(teacher, texts, frees_lm=each) for each in (False, True))
    assert weights[0] > 0 and weights[1] == 0
    assert_array_equal(freed.predict_proba(NEW), kept.predict_proba(NEW))


def test_a_failed_export_leaves_the_linear_student(teacher, monkeypatch):
    monkeypatch.setattr(distillation, "FAR_BEHIND", 2)
    monkeypatch.setattr(fine_tuning, "EPOCHS", 1)
    monkeypatch.delattr(fine_tuning, "_export")
    with pytest.warns(UserWarning, match="stays linear"):
        assert teacher.distill(coded(60, start=100)[0]).agreement_ > 0.8


def test_the_encoder_reads_only_what_the_tables_are_unsure_of(teacher, monkeypatch):
    monkeypatch.setattr(distillation, "FAR_BEHIND", 2)
    falling = iter(range(0, -99, -1))
    monkeypatch.setattr(distillation, "_distance", lambda *_: next(falling))
    monkeypatch.setattr(fine_tuning, "EPOCHS", 1)
    sizes, fit = [], regression.Regression.fit
    monkeypatch.setattr(regression.Regression, "fit", lambda *given: sizes.append(len(given[1].texts)) or fit(*given))
    monkeypatch.setattr(distillation, "SPARE_ROWS", 20)
    student = teacher.distill(coded(150, start=100)[0], answers=60).predictor_
    assert sizes == [9 + 45, 9 + 45 + 70]
    texts = student.task.read_texts(NEW)
    quick, slow = student.model(texts).logits, student.encoder(texts)
    margins = np.diff(np.sort(quick)[:, -2:])
    student.record = student.record.model_copy(update={"encoder_margin": float(np.median(margins))})
    wanted = np.where(margins < np.median(margins), (quick + slow) / 2, quick)
    assert_allclose(student.score(texts).logits, wanted, atol=1e-5)


def test_a_student_from_labels_gets_an_encoder_where_its_tables_fail(teacher, monkeypatch):
    monkeypatch.setattr(regression, "SLOPES", (0, 0))  # which silences them
    texts, labels = coded(90, start=100)
    assert Student.from_labels(texts, labels, base_model=teacher, fine_tune=False).agreement_ < 0.8
    student = Student.from_labels(texts, labels, base_model=teacher)
    assert "fine-tuned" in repr(student) and student.agreement_ > 0.9
    assert (student.predict(NEW) == coded(30)[1]).mean() > 0.9
