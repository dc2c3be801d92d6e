"""The labelling page, in a real Chromium."""

import json
import os
import random
import re
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from page import User, records
from playwright.sync_api import expect, sync_playwright
from tfidf import TfidfPredictor
from tiny import coded

from batchicl.cli.checking.files import CheckFile
from batchicl.cli.labelling.learning import BackgroundLearner
from batchicl.data.checks import key_of
from batchicl.prediction.model import Model

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM and "CI" not in os.environ, reason="needs chromium on PATH"),
]
TEXTS = [f"<img src=x> Ana Ruiz left Oslo on day {n}" for n in range(40)]
MANY = [f"class {letter}{n}" for letter in "abcd" for n in range(10)]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def start(browser, tmp_path):
    user = User(browser.new_page(), tmp_path)

    def begin(classes=(), texts=TEXTS, **flags):
        pd.DataFrame({"text": texts}).to_csv(tmp_path / "in.csv", index=False)
        return user.start(classes, **flags)

    yield begin
    user.page.close()
    user.running.close()
    assert user.faults == []


def rename(user, old, new):
    user.click(f"#classes button:has(span:text-is('{old}'))")
    user.type(new)


def keys(user):
    return [" ".join(text.split()) for text in user.sees("#choices button")]


class WithoutLM(Model):
    def choose_rows(self, texts, count, task, skipped, sample_rows, topics):
        return [(row, True) for row, text in enumerate(texts) if text not in skipped][:count]

    def find_new_topics(self, texts, task, skipped):
        return []


def test_the_guess_is_a_highlight_and_a_wrong_label_is_found_and_corrected(start):
    texts, labels = coded(60)
    label_of = dict(zip(texts, labels, strict=True))
    user = start(["shipping", "login", "billing"], texts)
    wrong = user.text
    user.type("login" if label_of[wrong] != "login" else "billing")
    for _ in range(29):
        user.type(label_of[user.text])
    BackgroundLearner(user.session, lambda: WithoutLM(TfidfPredictor()), None).start()
    expect(user.page.locator("#status")).to_have_text("Learned from 30 labels", timeout=60_000)
    assert user.sees("#choices .guessed span") == [label_of[user.text]] and not user.sees("[aria-pressed=true]")
    assert user.sees("#choices span") == ["shipping", "login", "billing"]
    user.press("=")
    user.page.select_option("#filter", "contradicted")
    expect(user.page.locator("#answers span")).to_have_text([wrong])
    user.click("#answers button")
    user.type(label_of[wrong])
    user.press(" ")
    assert len(user.saved) == 31 and user.saved.items() <= label_of.items()


def test_keys_outlast_renames_merges_and_restarts(start):
    user = start(["a", "b", "c"])
    user.type("refund")
    user.press("1", "2")
    rename(user, "a", "first")
    rename(user, "b", "C")
    for classes in (["a", "b", "c"], []):
        assert keys(user) == ["1 first", "3 c", "4 refund"]
        user.start(classes)
    assert list(user.saved.values()) == ["refund", "first", "c"]


def test_typing_only_searches_and_gives_what_was_offered(start):
    user = start(["Lost card", "card"])
    user.press("1", "/", "Enter")
    user.type("issue 0-2")
    user.type("card", "Shift+Enter")
    user.type("lost")
    user.type("los", "Shift+Enter")
    assert list(user.saved.values()) == ["Lost card", "issue 0-2", "card", "Lost card", "los"]


def test_nothing_is_answered_unseen_and_input_during_a_save_waits(start):
    user = start(["a", "b"])
    user.page.locator("#choices button").first.dblclick(delay=60)
    user.page.keyboard.press("2")
    assert list(user.read().saved.values()) == ["a"] and "only just appeared" in user.message
    held = []
    user.page.route("**/answer", lambda route: held.append(route))
    shown = user.text
    for key in ("2", "Control+z"):
        user.page.keyboard.press(key)
    user.page.keyboard.type("billing")
    while not held:
        user.page.wait_for_timeout(20)
    held[0].continue_()
    expect(user.page.locator("#message")).to_contain_text("Undid row")
    assert (user.text, len(user.saved), user.page.input_value("#search")) == (shown, 1, "billing")


def test_undo_brings_back_the_marks_and_enter_presses_no_clicked_button(start):
    user = start(["a", "b", "c"], kind="multi_label")
    user.press("1", "Enter", "1", "2", "Enter")
    user.click("#undo")
    assert user.sees("#chosen .own") == ["a ×", "b ×"]  # noqa: RUF001
    user.press("Control+y", "Control+z", "0")
    assert "lose your marks" in user.message
    user.press("2", "3")
    rename(user, "c", "d")
    user.press("Enter")
    user.click("#skip")
    user.press("2", "Enter", "0")
    assert list(user.saved.values()) == [["a"], ["a", "d"], "skipped", ["b"], []]


def test_spans_snap_to_words_and_the_one_that_is_clicked_changes(start):
    text = "\n\n\N{AIRPLANE DEPARTURE} Ana Ruiz\r\nleft Oslo for Lima"
    user = start(["name", "city"], [text], kind="spans")

    def drag(word, first, last):
        box = user.page.locator(f"#text span:text-is('{word}')").bounding_box()
        user.page.mouse.move(box["x"] + first * box["width"], box["y"] + 9)
        user.page.mouse.down()
        user.page.mouse.move(box["x"] + last * box["width"], box["y"] + 9, steps=3)
        user.page.mouse.up()

    user.press("ArrowRight", "ArrowRight", "ArrowRight", "Shift+ArrowLeft", "1")
    drag("Oslo", 0.35, 0.7)
    user.press("2")
    user.page.keyboard.down("Alt")
    drag("Lima", 0.01, 0.68)
    user.page.keyboard.up("Alt")
    user.type("part")
    assert user.sees("mark") == ["Ana Ruiz", "Oslo", "Lim"]
    user.click("mark span:text-is('Oslo')")
    user.press("Delete")
    user.click("mark span:text-is('Ana')")
    user.press("2")
    user.click("mark button[data-label=part]")
    user.press("Enter")
    assert [(text[s["start"] : s["end"]], s["label"]) for s in records(user.folder)[0]["label"]] == [
        ("Ana Ruiz", "city")
    ]


def test_on_a_phone_with_many_classes_all_is_in_view_and_each_text_opens_at_its_start(start):
    user = start(MANY, [f"Subject: {n}\n" + "שלום, הכרטיס לא הגיע.\n" * 90 for n in range(3)], kind="multi_label")
    user.page.set_viewport_size({"width": 390, "height": 720})
    user.page.locator("#text").evaluate("node => node.scrollTo(0, 9999)")
    user.click("#choices button:has-text('d9')")
    user.type("c3")
    for selector in ("#place", "#chosen .own >> nth=0", "#chosen .own >> nth=1", "#skip", "#undo", "#message"):
        expect(user.page.locator(selector)).to_be_in_viewport(ratio=0.99)
    user.click("#accept")
    assert user.page.evaluate("[document.documentElement.scrollWidth, scrollY, text.scrollTop]") == [390, 0, 0]
    assert list(user.saved.values()) == [["class c3", "class d9"]]


@pytest.mark.parametrize("kind", ["classification", "multi_label", "spans"])
def test_after_any_input_the_file_has_what_the_page_showed_as_saved(start, kind):
    """The expected answers come from the page's own messages, and nothing else."""
    chance, user = random.Random(0), start(["a", "b", "c"], kind=kind)
    presses = [*"112230-", "Enter", "Enter", "Enter", "Control+z", "Control+y", "ArrowRight", "ArrowRight", "Delete"]
    said = []
    user.page.expose_function("said", said.append)
    user.page.add_init_script("""addEventListener("DOMContentLoaded", () => new MutationObserver(() => {
        if (document.body.ariaBusy === "false" && window.wasBusy) said(message.textContent);
        window.wasBusy = document.body.ariaBusy === "true";
    }).observe(document.body, {attributeFilter: ["aria-busy"]}))""")
    user.page.reload()
    user.read()
    expected, before = {}, {}

    def correct():
        user.press("=")
        expect(user.page.locator("#answers > small")).to_have_text(f"{len(expected)} found")
        user.press(*["ArrowDown"] * chance.randrange(3), "Enter", "Escape")

    moves = [
        lambda: user.click(chance.choice(["#choices button", "#skip", "#none", "#text"])),
        lambda: user.type(chance.choice(["a", "new", "sue"])),
        lambda: user.page.reload() and user.read(),
        lambda: user.start(["a", "b", "c"]),
        correct,
        lambda: user.press(chance.choice(presses)),
    ]
    for _ in range(150):
        chance.choices(moves, [3, 2, 0.5, 0.3, 1, 20])[0]()
        for line in said:
            if found := re.fullmatch(r"(Saved:|Redid|Undid) row (\d+) of in.csv: (.*?)(?:, in place of (.*))?\.", line):
                verb, row, answer, earlier = found.groups()
                before[row] = expected.pop(row, None)
                assert before[row] == (answer if verb == "Undid" else earlier)
                expected |= {row: new} if (new := earlier if verb == "Undid" else answer) else {}
        said.clear()
        assert dict(filter(all, map(in_words, records(user.folder)))) == expected
    assert len(before) > 5


def in_words(record):
    label = record["label"]
    marks = [
        mark if isinstance(mark, str) else f"{record['text'][mark['start'] : mark['end']]} as {mark['label']}"
        for mark in ([label] if isinstance(label, str) else label or ())
    ]
    return str(record["row"]), ", ".join(marks) or record["status"] or (label == [] and "none fits")


def test_the_command_serves_the_page_and_its_model_learns(browser, model_folder, tmp_path):
    texts, labels = coded(40)
    pd.DataFrame({"text": texts}).to_csv(tmp_path / "in.csv", index=False)
    command = ["-m", "batchicl", "label", "in.csv", "--output=labels.jsonl", "--no-browser", f"--model={model_folder}"]
    with subprocess.Popen([sys.executable, *command], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            user = User(browser.new_page(), tmp_path)
            user.page.goto(process.stderr.readline().split()[2])
            for _ in range(12):
                user.read().type(labels[texts.index(user.read().text)])
            expect(user.page.locator("#status")).to_have_text("Learned from 12 labels", timeout=120_000)
            assert user.sees("#choices .guessed span") == [labels[texts.index(user.text)]]
        finally:
            process.terminate()
    assert json.loads((tmp_path / "labels.classes.json").read_text())["kind"] == "classification"
    assert not (tmp_path / "labels.jsonl.lock").exists()


def test_a_topic_is_named_after_its_texts_were_seen_and_undone_as_one(start):
    user = start()
    keys = list(user.session.file.rows)[1:4]
    user.session.topics = [(["oslo"], 0.3, keys)]
    user.click("#topics-tab")
    assert user.sees("#topics label") == [user.session.file.rows[key].text[0] for key in keys]
    user.click("#topics label")
    user.page.locator("#topics [name=name]").press_sequentially("travel 1")
    user.press("Enter")
    assert [(row["label"], row["random"]) for row in records(user.folder)] == [("travel 1", False)] * 2
    user.click("#tabs button")
    user.click("#undo")
    assert not user.saved


def test_checks_show_no_guess_narrow_the_intervals_and_are_a_sample_for_a_summary(start):
    user = start(["a", "b"], check=True)
    widths = []
    for _ in range(2):
        user.press(*"1122", "0")
        widths.append(user.page.locator("#shares .gauge div").first.bounding_box()["width"])
    assert widths[1] < 0.85 * widths[0] and not user.sees(".guessed")
    text_of = {key_of((text,)): text for text in TEXTS}
    checks = CheckFile.read(str(user.folder / "labels.jsonl"), multilabel=False).checks
    assert {text_of[check.key]: "".join(check.names) or "none fits" for check in checks} == user.saved
    assert len(checks) == 10 and user.sees("#shares span")[-1].strip() == "(none)"
    expect(user.page.locator("#warning")).to_be_hidden()
    user.press(*"---")
    expect(user.page.locator("#warning")).to_contain_text("skipped 3 of 13")
