"""From an unlabelled file to a served model: choosing rows, the page's routes, quality, fit and corrections."""

import codecs
import csv
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from serving import serving
from tfidf import TfidfPredictor
from tiny import coded, coded_sets, tagged, words, wrap

from batchicl import AutoBatchICL, analysis
from batchicl.aggregators.holdout import distinct_rows
from batchicl.aggregators.reader.cross_validation import read_apart_from_copies
from batchicl.app.cli.main import main
from batchicl.app.serving.corrections import Corrections
from batchicl.app.serving.corrections_file import CorrectionsFile
from batchicl.data.labelled import labelled_rows
from batchicl.data.reading import read_labelled
from batchicl.prediction.accuracy import estimate_share
from batchicl.prediction.cross_validation import group_examples
from batchicl.prediction.model import Model
from batchicl.task.task import Task

TEXTS, LABELS = coded(90)


def test_suggestions_cover_the_file_skip_copies_and_cost_no_second_pass(lm, inputs_of):
    rare = [f"{words(n, 1)} ZZZ 12345 67890 ZZZ" for n in range(6)]
    texts, model = (
        [*TEXTS, *rare, *(f"{text.upper()} " for text in TEXTS[:9]), *(f"{text}." for text in TEXTS[:30]), ""],
        wrap(lm, "auto"),
    )
    first = model.suggest(texts, 12)
    assert len({texts[row].lower().strip(" .") for row in first} - {""}) == 12 and set(rare) & {
        texts[row] for row in first
    }
    model.fit([texts[row] for row in first], [texts[row].split()[1].lower() for row in first])
    with inputs_of(lm) as calls:
        second = model.suggest(texts, 12)
    assert not calls and len({*first, *second}) == 24


def test_all_rows_come_in_the_end_and_bad_counts_are_refused():
    assert sorted(wrap().suggest(TEXTS[:5], 9)) == [0, 1, 2, 3, 4] and wrap().suggest([], 3) == []
    with pytest.raises(ValueError, match="From 1 to"):
        wrap().suggest(TEXTS, 0)


@pytest.mark.slow
def test_only_the_random_share_of_suggestions_estimates_or_calibrates_also_after_a_save(model_folder, tmp_path):
    model = AutoBatchICL.from_pretrained(model_folder)
    rows = model.suggest(TEXTS, 32)
    with (
        pytest.warns(UserWarning, match="Leaving out 24 calibration rows"),
        pytest.raises(ValueError, match="there are 8"),
    ):
        model.fit(*coded(3, 500)).calibrate([TEXTS[row] for row in rows], [LABELS[row] for row in rows], 0.9)
    model.fit([TEXTS[row] for row in rows], [LABELS[row] for row in rows]).save_pretrained(tmp_path)
    assert analysis.quality(AutoBatchICL.from_pretrained(tmp_path)).rows == analysis.quality(model).rows == 8


def test_quality_names_wrong_labels_confusions_and_small_classes_with_no_pass(lm, inputs_of, tmp_path):
    model = wrap(lm, "auto").fit([*TEXTS[:45], "<b>alone"], ["login", *LABELS[1:45], "<i>"], unlabelled=TEXTS[45:])
    with inputs_of(lm) as calls:
        report = analysis.quality(model)
    assert (calls, report.rows, report.too_few) == ([], 46, ["<i>"])
    assert report.interval[0] < report.accuracy < report.interval[1] and 0.85 < report.accuracy < 44 / 45
    assert report.confusions == [("login", "billing", 1)] and report.suspects[0][:4] == (
        0,
        TEXTS[0],
        "login",
        "billing",
    )
    assert report.classes[2] == {"label": "login", "examples": 16, "precision": 1.0, "recall": 15 / 16} | {
        "precision_rows": 15,
        "recall_rows": 16,
    }
    assert "15 of 16, 94%" in str(report) and "0 of 1, too early to tell" in str(report)
    assert TEXTS[0] in str(report)
    report.save(tmp_path / "a.json"), report.save(tmp_path / "a.html")
    assert json.loads((tmp_path / "a.json").read_text())["accuracy"] == report.accuracy
    assert "&lt;i&gt;" in (page := (tmp_path / "a.html").read_text()) and "<i>" not in page


def test_labels_that_mean_nothing_are_judged_as_chance():
    chance = random.Random(0)
    report = analysis.quality(
        wrap(aggregator="reader:zero_shot").fit(
            [words(n, 3) for n in range(60)], [chance.choice("ab") for _ in range(60)]
        )
    )
    assert report.interval[0] < 0.5 < report.interval[1] + 0.1


@pytest.mark.parametrize("form", ["{}.", "Hi, {} thanks", "{} #4417", "RE: {}!!"])
def test_near_copies_of_arbitrary_labels_are_judged_as_chance(form):
    texts, labels = [words(n, 6) for n in range(20)], list("abcd" * 5)
    report = analysis.quality(wrap(aggregator="reader").fit([*texts, *map(form.format, texts)], labels * 2))
    assert report.rows == 20 and report.accuracy < 0.5 and report.interval[0] < 0.25


def test_a_few_rows_are_too_early_to_tell():
    report = str(analysis.quality(wrap(aggregator="reader").fit([words(n, 3) for n in range(8)], list("ab" * 4))))
    assert report.startswith("It is too early to tell") and "Twice the labels" not in report


def test_a_held_out_example_is_read_without_its_near_copy_in_view():
    fit = wrap(aggregator="reader").fit([*TEXTS[:9], TEXTS[0] + "."], [*LABELS[:9], LABELS[0]]).predictor_
    groups = group_examples(fit)
    places = [[fit.places[example] for example in group] for group in groups]
    ((place, apart),) = read_apart_from_copies(fit.lm, fit.state.featuriser, fit.examples, places).items()
    assert sorted(max(groups, key=len)) == [0, 9]
    fitted = fit.state.labelled.features.states[distinct_rows(fit.examples)[place]]
    assert (apart.states - fitted).abs().max() > 1e-3


def test_confidence_on_unlabelled_texts_can_lower_the_estimate_and_never_lifts_it():
    model = wrap(aggregator="reader").fit(TEXTS[:30], LABELS[:30])
    alone, alike, unlike = (
        analysis.quality(model, texts) for texts in (None, TEXTS[30:], [words(n, 4) for n in range(30)])
    )
    assert unlike.accuracy + 0.1 < alike.accuracy <= alone.accuracy and unlike.used_unlabelled
    assert estimate_share(2, 12, 0.6)[0] <= 2 / 12


@pytest.mark.parametrize(
    ("aggregator", "examples", "measure"),
    [("auto", coded_sets(40), "F1"), ("auto", tagged(20), "F1"), ("bayes", coded(9), "accuracy")],
)
def test_other_kinds_and_aggregators(aggregator, examples, measure):
    report = analysis.quality(wrap(aggregator=aggregator).fit(*examples))
    assert (report.measure, report.rows) == (measure, len(examples[0]))
    assert report.accuracy > 0.85 if measure == "F1" else report.accuracy < 0.7  # a random LM knows nothing by itself


def test_the_interval_holds_the_truth_nine_times_in_ten():
    chance = random.Random(0)
    draws = [(truth := chance.uniform(0.5, 0.97), sum(chance.random() < truth for _ in range(30))) for _ in range(300)]
    held = [low <= truth <= high for truth, right in draws for low, high in [estimate_share(right, 30)[1]]]
    assert 0.85 < sum(held) / 300 < 0.95


@pytest.fixture
def tickets(tmp_path):
    pd.DataFrame({"text": [f"={TEXTS[0]}", *TEXTS[1:]]}).to_csv(tmp_path / "tickets.csv", index=False)
    return tmp_path / "tickets.csv"


def test_through_a_spreadsheet_to_a_saved_model_and_a_correction(tickets, model_folder, tmp_path, capsys):
    labels, model = tmp_path / "labels.csv", ["--model", str(model_folder)]
    for count in (24, 66):
        assert main(["suggest", str(tickets), f"--output={labels}", f"--count={count}", *model]) == 0
        rows = pd.read_csv(labels, keep_default_na=False)
        rows.assign(label=[LABELS[row - 2] for row in rows.row]).to_csv(
            labels, index=False, sep=";", quoting=csv.QUOTE_ALL
        )
    assert sorted(rows.row) == list(range(2, 92)) and f"'={TEXTS[0]}" in set(rows.text)
    assert main(["fit", f"--examples={labels}", f"--save={tmp_path}/router", *model]) == 0
    assert f"from {rows.random.sum()} examples by cross-validation" in capsys.readouterr().out

    (tmp_path / "fix.csv").write_text(f"text,label\n={TEXTS[0]},Login\nnew one,billing\n")
    assert (
        main(
            [
                "fit",
                f"--model={tmp_path}/router",
                f"--examples={tmp_path}/fix.csv",
                "--add",
                f"--save={tmp_path}/router",
            ]
        )
        == 0
    )
    loaded = AutoBatchICL.from_pretrained(tmp_path / "router")
    assert (len(loaded.examples_), list(loaded.predict([f"={TEXTS[0]}"]))) == (91, ["login"])
    assert main(["suggest", str(tickets), f"--output={tmp_path}/fix.csv", *model]) == 2
    assert "not a file of labels" in capsys.readouterr().err


@pytest.fixture
def suggest(tickets, model_folder, tmp_path):
    def run(*flags, source=tickets):
        assert main(["suggest", str(source), f"--output={tmp_path}/l.csv", f"--model={model_folder}", *flags]) == 0
        return list(csv.reader((tmp_path / "l.csv").read_text("utf-8-sig").splitlines()))

    return run


def test_suggest_keeps_the_users_columns_and_the_marks_in_any_language(suggest, tmp_path):
    rows = [["2", "card lost", "a", "WAHR", "keep A", "B", "C", "D"], ["3", "'=fee", "b", "Faux", "", "F", "G", "H"]]
    (tmp_path / "l.csv").write_text("Row,Text, Label,RANDOM,,,note,note\n" + "\n".join(map(",".join, rows)))
    header, first, second, _ = suggest("--count=1")
    assert header[:8] == ["row", "text", "label", "random", "", "", "note", "note"]
    assert [first[:8], second[:8]] == [
        [*row[:3], mark, *row[4:]] for row, mark in zip(rows, ("True", "False"), strict=True)
    ]
    (tmp_path / "l.csv").write_text("row,text,label,random\n2,card lost,a,perhaps")
    with pytest.raises(ValueError, match=r"Row 2 in .* 'perhaps' as random"):
        read_labelled(tmp_path / "l.csv")


def test_texts_that_a_spreadsheet_changed_are_named_and_not_suggested_again(suggest, tmp_path):
    texts = ["Le café était fermé", "'=quoted", "=1+1 is it", "007 a"]
    pd.DataFrame({"text": texts}).to_csv(source := tmp_path / "in.csv", index=False)
    suggest("--count=4", source=source)
    content = (tmp_path / "l.csv").read_bytes()
    assert content.startswith(codecs.BOM_UTF8)
    assert sorted(record["text"] for _, record in read_labelled(tmp_path / "l.csv").records()) == sorted(texts)
    (tmp_path / "l.csv").write_text(content[3:].decode("cp1252").replace("007 a", "7 a"), "utf-8")
    with pytest.warns(UserWarning, match="2 texts are not as they were written"):
        read_labelled(tmp_path / "l.csv")
    assert len(suggest("--count=4", source=source)) == 5


def test_a_pair_and_its_reverse_are_two_rows():
    assert sorted(wrap().suggest([("A dog runs", "An animal runs"), ("An animal runs", "A dog runs")], 4)) == [0, 1]


@pytest.mark.parametrize(
    ("name", "kind", "both", "expected"),
    [
        ("l.jsonl", None, "tea/coffee", "tea/coffee"),
        ("l.jsonl", None, "tea, coffee", "tea, coffee"),
        ("l.csv", None, "tea/coffee", "tea/coffee"),
        ("l.csv", None, "tea;coffee", ["coffee", "tea"]),
        ("l.csv", "classification", "tea, coffee", "tea, coffee"),
        ("l.csv", "multi_label", "tea", ["tea"]),
    ],
)
def test_a_labels_file_is_read_as_its_kind(tmp_path, name, kind, both, expected):
    rows = pd.DataFrame(
        {"row": [2, 3, 4], "text": list("abc"), "label": ["tea", "coffee", both], "random": True, "kind": kind}
    )
    rows.to_csv(tmp_path / "l.csv", index=False), rows.to_json(tmp_path / "l.jsonl", orient="records", lines=True)
    label = labelled_rows(read_labelled(tmp_path / name), [1], [2]).labels[2]
    assert (sorted(label) if isinstance(label, set) else label) == expected


def test_added_rows_keep_their_marks(model_folder, tmp_path):
    AutoBatchICL.from_pretrained(model_folder).fit(TEXTS[:6], LABELS[:6], off_topic=["qq"]).save_pretrained(
        tmp_path / "m"
    )
    rows = {"text": [*TEXTS[6:8], "zz"], "label": [*LABELS[6:8], None], "row": [1, 2, 3], "random": [True, False, True]}
    pd.DataFrame(rows | {"status": [None, None, "none fits"]}).to_csv(tmp_path / "new.csv", index=False)
    assert (
        main(["fit", f"--model={tmp_path}/m", f"--examples={tmp_path}/new.csv", "--add", f"--save={tmp_path}/m"]) == 0
    )
    task = AutoBatchICL.from_pretrained(tmp_path / "m").predictor_.task
    assert (len(task), len(task.picked), sorted(task.off_topic)) == (8, 1, [("qq",), ("zz",)])


@pytest.mark.parametrize("count", [1, 2])
def test_a_last_correction_without_its_line_end_is_kept(tmp_path, count):
    content = "\n".join(json.dumps({"texts": [f"new {n}"], "labels": ["login"]}) for n in range(count))
    (path := tmp_path / "fixes.jsonl").write_text(content)
    assert len(corrections_in(path).listed()) == 9 + count
    assert len(corrections_in(path).listed()) == 9 + count


def corrections_in(path, texts=TEXTS[:9], labels=LABELS[:9]):
    file = CorrectionsFile(path, Task.parse(texts, labels))
    return Corrections(file, Model(TfidfPredictor(task=file.read())))


def test_a_deleted_example_leaves_the_file_and_stays_deleted(tmp_path):
    corrections = corrections_in(path := tmp_path / "fixes.jsonl")
    corrections.apply({"texts": ["my secret", TEXTS[0]], "labels": ["login", "login"]})
    corrections.apply({"texts": ["my secret", TEXTS[0]]})
    assert "secret" not in path.read_text() and TEXTS[0] not in path.read_text()
    assert [each["text"] for each in corrections_in(path).listed()] == TEXTS[1:9]


def test_a_later_save_has_the_last_word_on_the_texts_that_it_changes(tmp_path):
    corrections = corrections_in(path := tmp_path / "fixes.jsonl")
    corrections.apply({"texts": [TEXTS[0], TEXTS[3], "new"], "labels": ["login"] * 3})
    corrections.apply({"texts": [TEXTS[6]]})
    later = ["shipping", *LABELS[1:6], "login", *LABELS[7:9], "shipping"]
    for _ in range(2):
        label_of = {each["text"]: each["label"] for each in corrections_in(path, [*TEXTS[:9], "new"], later).listed()}
        assert [label_of[text] for text in (TEXTS[0], TEXTS[3], TEXTS[6], "new")] == [
            "shipping",
            "login",
            "login",
            "shipping",
        ]


@pytest.mark.parametrize("labels", [[{}, {}], ["billing", "login"], [["billing"]] * 2, [None] * 2])
def test_a_bad_correction_is_refused_and_not_kept(tmp_path, labels):
    with pytest.raises(ValueError, match="label"):
        corrections_in(path := tmp_path / "fixes.jsonl").apply({"texts": ["e", "e"], "labels": labels})
    assert not path.read_text()


def test_a_file_of_corrections_is_folded_into_a_save(model_folder, tmp_path):
    AutoBatchICL.from_pretrained(model_folder).fit(TEXTS[:9], LABELS[:9]).save_pretrained(folder := tmp_path / "m")
    corrections = corrections_in(path := tmp_path / "fixes.jsonl")
    corrections.apply({"texts": [TEXTS[1]]})
    corrections.apply({"texts": [TEXTS[0], "new"], "labels": ["login"] * 2})
    assert main(["fit", f"--model={folder}", f"--examples={path}", "--add", f"--save={folder}"]) == 0
    examples = AutoBatchICL.from_pretrained(folder).examples_
    assert [each._asdict() | {"source": each.source} for each in examples] == corrections.listed()


@pytest.mark.slow
def test_corrections_hold_at_once_are_learned_and_survive_a_kill(model_folder, tmp_path):
    pd.DataFrame({"text": TEXTS[:9], "label": LABELS[:9]}).to_csv(tmp_path / "a.csv", index=False)
    flags = f"--examples={tmp_path}/a.csv", f"--corrections={tmp_path}/fixes.jsonl", "--dtype=float32"

    def predictions(*texts):
        return [answer["prediction"] for answer in ask("/predict", {"texts": texts})[1]["answers"]]

    with serving(model_folder, *flags) as (_, ask), ThreadPoolExecutor(4) as pool:
        change = {"texts": ["hiring now", TEXTS[0]], "labels": ["jobs", "login"]}
        assert ask("/examples", change, {})[0] == 401
        assert "'Login' is not a class" in ask("/examples", {"texts": ["a"], "labels": ["Login"]})[1]["detail"]
        assert ask("/examples", change) == (200, {"examples": 10})
        assert predictions("hiring now", TEXTS[0]) == ["jobs", "login"]
        while "jobs" not in ask("/health")[1]["classes"]:
            time.sleep(0.02)
        assert predictions("hiring now please", "hiring now") == ["jobs", "jobs"]
        assert ask("/examples", {"texts": [TEXTS[1]]}, method="DELETE") == (200, {"examples": 9})
        assert all(
            status == 200
            for status, _ in pool.map(lambda n: ask("/examples", {"texts": [f"t{n}"], "labels": ["jobs"]}), range(8))
        )
        listed = ask("/examples")[1]["examples"]
    with (tmp_path / "fixes.jsonl").open("a") as file:  # as a kill within a write leaves it
        file.write('{"texts": ["tor')
    replayed = corrections_in(tmp_path / "fixes.jsonl")
    assert replayed.listed() == listed and len(listed) == 17
    assert (tmp_path / "fixes.jsonl").read_text().endswith("}\n")


@pytest.mark.slow
def test_the_threshold_follows_a_correction(model_folder, tmp_path):
    texts, labels = coded(30, start=100)
    model = AutoBatchICL.from_pretrained(model_folder, dtype="float32").fit(TEXTS[:15], LABELS[:15])
    model.calibrate(texts, labels, 0.9), model.save_pretrained(tmp_path / "model")
    with serving(tmp_path / "model", f"--corrections={tmp_path}/fixes.jsonl") as (_, ask):
        version, query = ask("/health")[1]["version"], {"texts": [TEXTS[30]]}
        assert "guarantee cannot be kept" in ask("/examples", {"texts": texts[:20], "labels": labels[:20]})[1]["detail"]
        assert ask("/predict", query)[1]["answers"][0]["prediction"] == LABELS[30]
        ask("/examples", {"texts": TEXTS[:15], "labels": LABELS[1:16]})
        while ask("/health")[1]["version"] == version:
            time.sleep(0.02)
        assert ask("/predict", query)[1]["answers"][0]["prediction"] is None


def test_corrections_are_off_without_a_token(model_folder, capsys, monkeypatch):
    monkeypatch.delenv("BATCHICL_TOKEN", raising=False)
    assert main(["serve", f"--model={model_folder}", "--corrections=fixes.jsonl"]) == 2
    assert "needs BATCHICL_TOKEN" in capsys.readouterr().err
