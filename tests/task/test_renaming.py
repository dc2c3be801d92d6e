"""Renaming, merging and retiring classes gives what a fresh fit on the new classes gives."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from tiny import coded, coded_sets, tagged, varied, wrap

from batchicl import AutoBatchICL
from batchicl.aggregators import ReaderAggregator
from batchicl.app.cli.main import main
from batchicl.protocol import Query
from batchicl.task.origins import Origin
from batchicl.task.renaming import Renaming
from batchicl.task.spec import TaskSpec
from batchicl.task.task import Task, text_key
from batchicl.utils.hashing import row_digest

TEXTS, LABELS = coded(9)
ROWS, TRUTH = coded(45, start=100)
QUERIES = coded(6, start=900)[0]
MERGE = {"billing": "orders", "shipping": "orders"}

pytestmark = pytest.mark.filterwarnings("ignore:Retiring")


def after(renames, labels):
    return [renames.get(label, label) for label in labels]


def renamed(task, renames):
    return Renaming.read(renames, task.classes, has_levels=bool(task.spec.levels)).of_task(task, keeps_texts=True)


def load(folder):
    return AutoBatchICL.from_pretrained(folder, dtype="float32", progress=False)


@pytest.mark.parametrize("renames", [MERGE, {"billing": "login", "login": "billing"}, {"shipping": None}])
def test_a_loaded_model_becomes_a_fresh_fit_and_survives_a_save(renames, model_folder, tmp_path):
    model = load(model_folder).fit(TEXTS, LABELS)
    model.calibrate(ROWS, TRUTH, 0.7)
    model.save_pretrained(tmp_path / "v1")
    load(tmp_path / "v1").rename_classes(renames).save_pretrained(tmp_path / "v2")
    changed = load(tmp_path / "v2")

    pairs = list(zip(TEXTS, after(renames, LABELS), strict=True))
    model.set_calibration(None)
    model.fit(*zip(*(pair for pair in pairs if pair[1]), strict=True), off_topic=[t for t, label in pairs if not label])
    model.calibrate(ROWS, after(renames, TRUTH), 0.7)
    assert changed.examples_ == model.examples_
    assert changed.predictor_.calibration.digest() == model.predictor_.calibration.digest()
    assert_allclose(changed.predict_proba(QUERIES), model.predict_proba(QUERIES), atol=1e-4)
    assert_allclose(changed.in_scope(QUERIES), model.in_scope(QUERIES), atol=1e-4)
    answers = changed.predict(QUERIES, abstain=True).tolist()
    assert answers == model.predict(QUERIES, abstain=True).tolist() and any(answers)


def test_the_wording_the_prior_and_the_marks_follow():
    names = {"a": "first", "b": "second", "e": "fifth"}
    spec = TaskSpec(label_names=names, descriptions={"a": "A.", "b": "B.", "c": "C."}, label_order=list("ecbad"))
    task = Task.parse(list("vwxyz"), list("abcde"), spec, prior=dict(zip("abcde", [1, 2, 4, 8, 16], strict=True)))
    origins = [Origin("teacher", 0.5), Origin(), Origin(), Origin(weight=3), Origin()]
    task = task.with_origins(origins).with_confirmed({task.labelled_digests()[1], task.labelled_digests()[2]})
    task = task.with_picked({row_digest(("y",))}).with_places({text_key(("w",)): "row 3"})

    new = renamed(task, {"a": "ab", "b": "ab", "c": None, "d": "dd", "e": "ee"})
    assert dict(zip(new.classes, new.wordings, strict=True)) == {"ab": "first or second", "dd": "dd", "ee": "fifth"}
    assert new.descriptions == {"ab": "A. B."} and new.spec.label_order == ["ee", "ab", "dd"]
    assert new.prior == {"ab": 3, "dd": 8, "ee": 16} and new.off_topic == [("x",)]
    assert list(new.origins) == origins[:2] + origins[3:]
    assert new.confirmed == {new.labelled_digests()[1]} and (new.picked, new.places) == (task.picked, task.places)
    assert renamed(task, {"e": "d"}).spec.label_order == list("cbad")


def test_several_labels_and_spans_keep_their_texts():
    texts, labels = coded_sets(8)
    model = wrap(aggregator="reader").fit(texts, labels, label_names={"unused": "unused", "login": "login"})
    with pytest.warns(UserWarning, match="takes that label from 4 examples"):
        model.rename_classes(MERGE | {"login": None, "unused": "spare"})
    assert model.classes_.tolist() == ["orders", "spare"]
    assert [label for _, label in model.examples_] == [["orders"] * bool(set(own) & set(MERGE)) for own in labels]

    texts, spans = tagged(6)
    model = wrap(aggregator="auto").fit(texts, spans).rename_classes({"city": "place", "price": None})
    assert [label for _, label in model.examples_] == [[own[0] | {"label": "place"}] for own in spans]
    assert {span["label"] for found in model.extract(tagged(3, 20)[0]) for span in found} == {"place"}


def test_a_branch_stands_for_the_paths_below_it():
    task = Task.parse(list("wxyz"), ["a", "a > p", "a > q", "b > r"], TaskSpec(levels=["team", "reason"]))
    assert renamed(task, {"a": "c", "a > q": "b > r"}).labels == ["c", "c > p", "b > r", "b > r"]
    assert renamed(task, {"a": "a > p", "b": None}).labels == ["a > p", "a > p", "a > q"]


@pytest.mark.parametrize(
    ("renames", "message"),
    [
        ({"biling": "orders"}, "no class 'biling'. The classes are 'billing'"),
        (MERGE | {"login": None}, "only the class 'orders'"),
        (dict.fromkeys(LABELS), "no class"),
        ({"billing": ["a", "b"]}, "To split a class"),
        ({"billing": " "}, "must be one label"),
        ({"billing": 3}, "mix numbers and strings"),
        ({"billing": "Login"}, "but 'login' is"),
        (["billing"], "Pass a dict"),
    ],
)
def test_a_bad_renaming_changes_nothing(renames, message):
    model = wrap().fit(TEXTS[:3], LABELS[:3])
    before = model.predictor_
    with pytest.raises(ValueError, match=message):
        model.rename_classes(renames)
    assert model.predictor_ is before


def test_retired_examples_are_never_lost_silently():
    with pytest.warns(UserWarning, match=f"turns 3 examples into off-topic texts.*{TEXTS[1]}"):
        wrap(aggregator="reader").fit(TEXTS, LABELS).rename_classes({"login": None})
    model = wrap().fit(TEXTS[:3], LABELS[:3])
    with pytest.raises(TypeError, match="rename_classes"):
        model.remove_examples("login")
    with pytest.warns(UserWarning, match=f"removes 1 example.*{TEXTS[1]}"):
        assert model.rename_classes({"login": None}).classes_.tolist() == ["billing", "shipping"]


def test_calibration_rows_of_a_lost_class_are_named_and_can_be_mended():
    model = wrap(aggregator="reader").fit(TEXTS, LABELS)
    model.calibrate(ROWS, TRUTH, 0.8)
    model.add_examples(TEXTS, after(MERGE, LABELS))
    with pytest.warns(UserWarning, match=r"30 of the 45 .* no longer exist \('billing', 'shipping'\).*rename_classes"):
        assert not any(model.predict(ROWS, abstain=True))
    assert model.rename_classes(MERGE).predict(ROWS, abstain=True).tolist() == after(MERGE, TRUTH)


def test_a_save_carries_what_unlabelled_texts_taught_over_to_the_new_classes(model_folder, tmp_path):
    def rule_scores(model, features):
        return model.state_.mixture.scores(features).detach()

    model = load(model_folder).fit(TEXTS, LABELS, unlabelled=varied(90), prior="unlabelled")
    model.save_pretrained(tmp_path / "v1")
    features = model.aggregator_.features(model.predictor_.lm, model.state_, [Query((text,)) for text in QUERIES])
    billing, login, shipping = rule_scores(model, features).T
    shares = np.exp(model.predictor_.log_prior)

    load(tmp_path / "v1").rename_classes({"login": "zone"}).rename_classes(MERGE).save_pretrained(tmp_path / "v2")
    merged = load(tmp_path / "v2")
    assert_allclose(rule_scores(merged, features), torch.stack([billing.maximum(shipping), login], 1), atol=1e-4)
    assert np.exp(-np.diff(merged.predictor_.log_prior)) == pytest.approx((shares[0] + shares[2]) / shares[1], 1e-4)
    assert np.isfinite(merged.cross_validated_logits()).all()

    fresh = load(model_folder).fit(TEXTS, after(MERGE, LABELS), unlabelled=varied(90), prior="unlabelled")
    assert_allclose(model.rename_classes(MERGE).predict_proba(QUERIES), fresh.predict_proba(QUERIES), atol=1e-4)


def test_an_adapters_blend_follows_a_swap_and_leaves_a_merged_class_to_the_reader():
    biases = [["billing", 1.0], ["login", -2.0], ["shipping", 0.5], ["other", 0.0]]
    blend = {"biases": biases, "reader": 0.5, "lm": 1.0, "threshold": None}
    reader = ReaderAggregator.from_pretrained(context="zero_shot", adapter_blend=blend)
    model = wrap(aggregator=reader).fit([*TEXTS, "Nice day."], [*LABELS, "other"])
    before = model.predict_proba(QUERIES)
    model.rename_classes({"billing": "login", "login": "billing"})
    assert_allclose(model.predict_proba(QUERIES), before[:, [1, 0, 2, 3]], atol=1e-4)
    model.rename_classes({"other": "shipping"})
    assert model.state_.head.blend.trained.tolist() == [True, True, False]
    assert len(reader.config.adapter_blend["biases"]) == 4


def test_the_command_agrees_with_python_and_reads_files_with_the_old_names(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"text": TEXTS, "label": LABELS}).to_csv("examples.csv", index=False)
    pd.DataFrame({"text": ROWS, "label": TRUTH}).to_csv("real.csv", index=False)
    files = [f"--model={model_folder}", "--dtype=float32", "--examples=examples.csv", "--calibration=real.csv"]
    changes = ["--rename-class", "Billing = a=b", "--retire-class", "login"]
    assert main(["fit", *files, "--precision=0.7", "--save=v1"]) == 0
    assert main(["fit", "--model=v1", *changes, "--save=v2"]) == 0
    assert main(["fit", *files, "--precision=0.7", *changes, "--save=v3"]) == 0

    expected = load("v1").rename_classes({"billing": "a=b", "login": None})
    for model in map(load, ("v2", "v3")):
        assert model.identity() == expected.identity()
        assert model.predictor_.calibration.digest() == expected.predictor_.calibration.digest()

    for flags, message in [(["--rename-class=login"], "OLD=NEW"), ([*changes, "--retire-class=billing"], "twice")]:
        assert main(["fit", "--model=v1", *flags, "--save=v4"]) != 0
        assert message in capsys.readouterr().err
