"""The labelling page, in a real browser."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from page import TEXTS, User, records
from playwright.sync_api import expect
from tfidf import TfidfPredictor
from tiny import coded

from batchicl.app.labelling.learning import BackgroundLearner
from batchicl.app.labelling.session import TopicCard
from batchicl.app.summaries.checking.checks import key_of
from batchicl.app.summaries.checking.files import CheckFile
from batchicl.prediction.model import Model

pytestmark = pytest.mark.slow
MANY = [f"class {letter}{n}" for letter in "abcd" for n in range(10)]


def rename(user, old, new):
    user.click(f"#classes button:has(span:text-is('{old}'))")
    user.type(new)


def keys(user):
    return [" ".join(text.split()) for text in user.sees("#choices button")]


class WithoutLM:
    def __init__(self, model):
        pass

    def choose_rows(self, texts, count, task, skipped, sample_rows, topics):
        return [(row, True) for row, text in enumerate(texts) if text not in skipped][:count]

    def find_new_topics(self, texts, task, skipped):
        return []

    def embed_sample(self, texts):
        return np.array([[word in text for word in ("invoice", "password", "parcel")] for (text,) in texts], float)


def test_the_guess_is_a_highlight_and_a_wrong_label_is_found_and_corrected(start, monkeypatch):
    monkeypatch.setattr("batchicl.app.labelling.row_chooser.RowChooser", WithoutLM)
    texts, labels = coded(60)
    label_of = dict(zip(texts, labels, strict=True))
    user = start(["shipping", "login", "billing"], texts)
    wrong = user.text
    user.type("login" if label_of[wrong] != "login" else "billing")
    for _ in range(29):
        user.type(label_of[user.text])
    BackgroundLearner(user.session, lambda: Model(TfidfPredictor()), None).start()
    expect(user.page.locator("#status")).to_have_text("Learned from 30 labels", timeout=60_000)
    assert user.sees("#choices .guessed span") == [label_of[user.text]] and not user.sees("[aria-pressed=true]")
    assert user.sees("#choices span") == ["shipping", "login", "billing"]
    user.press("=")
    user.page.select_option("#filter", "contradicted")
    expect(user.page.locator("#answers span")).to_have_text([wrong])
    user.click("#answers button")
    user.press("Enter")
    assert user.message.startswith("Confirmed") and records(user.folder)[0]["confirmed"] and not user.session.doubts
    user.press("Control+z")
    assert "confirmed" not in records(user.folder)[0] and len(user.session.topics) == 3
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
    user = start(["Lost card", "card", "not spam", "email_send"])
    user.press("1", "/", "Enter")
    user.type("issue 0-2")
    user.type("card")
    user.type("lost")
    user.type("los", "Shift+Enter")
    user.type("Email send", "Shift+Enter")
    user.type("spam")
    assert "No class starts with that" in user.message
    user.press("ArrowDown", "Enter")
    user.type("spam", "Shift+Enter")
    wanted = ["Lost card", "issue 0-2", "card", "Lost card", "los", "email_send", "not spam", "spam"]
    assert list(user.saved.values()) == wanted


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
    user.type("class c3")
    for selector in ("#place", "#chosen .own >> nth=0", "#chosen .own >> nth=1", "#skip", "#undo", "#message"):
        expect(user.page.locator(selector)).to_be_in_viewport(ratio=0.99)
    user.click("#accept")
    assert user.page.evaluate("[document.documentElement.scrollWidth, scrollY, text.scrollTop]") == [390, 0, 0]
    assert list(user.saved.values()) == [["class c3", "class d9"]]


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


def with_topics(user):
    keys = list(user.session.file.rows)
    user.session.topics = [TopicCard(["oslo"], 0.3, keys[1:4]), TopicCard(["lima"], 0.2, keys[5:8])]
    user.reload().click("#topics-tab")
    return [user.session.file.rows[key].text[0] for key in keys]


def test_ticks_and_names_of_a_topic_outlast_naming_another_a_reload_and_an_undo(start):
    user = start(["old"])
    texts = with_topics(user)
    first, second = (user.page.locator(f"#topics form[data-number='{number}']") for number in (0, 1))
    user.click("#topics form[data-number='1'] label")
    second.locator("[name=name]").press_sequentially("2 travel")
    first.locator("[name=name]").fill("old")
    first.locator("button").dblclick(delay=60)
    assert user.read().saved == dict.fromkeys(texts[1:4], "old") and user.message.startswith("Saved")
    user.press("Control+z", "Control+y")
    user.reload().click("#topics-tab")
    assert user.page.locator("#names option").get_attribute("value") == "old"
    user.click("#topics form button")
    assert user.saved == dict.fromkeys(texts[1:4], "old") | dict.fromkeys(texts[6:8], "2 travel")
    assert not any(row["random"] for row in records(user.folder))


@pytest.mark.parametrize("kind", ["classification", "multi_label", "spans"])
@pytest.mark.parametrize("name", ["2fa", "5 stars", "10x", "9 to 5"])
def test_a_name_that_starts_with_a_digit_answers_nothing_else(start, kind, name):
    user = start(list("abcde"), kind=kind)
    shown = user.text
    user.press("Home")
    for letter in name:  # slowly enough for the page to act on each key
        user.page.keyboard.press("Space" if letter == " " else letter)
        user.read(300)
    user.press("Enter", *["Enter"] * (kind != "classification"))
    (record,) = records(user.folder)
    assert record["text"] == shown and user.session.marking.names(record) == [name]


def test_an_opened_answer_is_kept_by_escape_and_skip_and_an_undone_correction_is_not_saved_again(start):
    user = start(["a", "b"])
    first = user.text
    user.press("1")
    second = user.text
    for key in ("Escape", "-", "Enter"):
        user.open(first)
        assert user.text == first and user.sees("#chosen .own") == ["a"] and user.page.is_visible("#keep")
        user.press(key)
        assert user.text == second and user.saved == {first: "a"}
    user.open(first)
    user.press("2", "Control+z")
    assert user.sees("#chosen .own") == ["a"]
    user.press("Enter")
    assert user.saved == {first: "a"}
    user.start()
    user.press("Control+z")
    assert user.saved == {first: "a"} and "nothing to undo" in user.message


def test_going_back_some_rows_keeps_the_newer_answers_as_drafts_in_their_order(start):
    user = start(["a", "b"])
    user.press("1")
    user.type("new")
    user.press("2")
    later = list(user.saved.items())[1:]
    user.press(*["Control+z"] * 3, "2")
    for text, label in later:
        assert (user.text, user.chosen) == (text, [label]) and text not in user.saved
        user.press("Enter")
    assert list(user.saved.values()) == ["b", "new", "b"]


def test_the_accept_button_takes_a_typed_name_as_enter_does(start):
    user = start(["a"], kind="multi_label")
    user.press("1")
    user.page.keyboard.type("typed")
    user.click("#accept")
    assert user.chosen == ["a", "typed"] and not user.saved
    user.click("#accept")
    assert list(user.saved.values()) == [["a", "typed"]]


def test_a_typed_name_stays_with_its_row(start):
    user = start(["a"])
    user.press("1")
    user.page.keyboard.type("half a na")
    user.press("Control+z")
    assert user.page.input_value("#search") == ""
    user.press("Control+y")
    user.click("#tabs button:has-text('Review')")
    user.press("Escape")
    assert user.reload().page.input_value("#search") == "half a na"


def test_review_searches_whole_texts_and_keeps_its_search_after_a_correction(start):
    user = start(["a", "b"], [f"{'word ' * 600}needle{number}" for number in range(3)])
    needle = user.text.split()[-1]
    user.press("1", "1")
    user.open(needle)
    user.press("2", "=")
    expect(user.page.locator("#answers b")).to_have_text(["b"])
    assert user.page.input_value("#search") == needle and user.sees("#answers span")[0].endswith(needle)


def test_an_empty_class_is_deleted_and_gives_its_key_back(start):
    user = start(["a", "typo", "c"])
    user.press("1")
    user.click("#classes button:has-text('a')")
    expect(user.page.locator("#delete")).to_be_hidden()
    user.page.select_option("#from", "typo")
    user.click("#delete")
    user.type("new")
    user.start(["a", "typo", "c"])
    assert keys(user) == ["1 a", "2 new", "3 c"]


def test_shortcuts_go_by_their_place_and_an_input_methods_keys_are_its_own(start):
    user = start(["a", "b"])

    def send(**event):
        user.page.evaluate(
            "event => document.activeElement.dispatchEvent(new KeyboardEvent('keydown', {bubbles: true, ...event}))",
            event,
        )
        return list(user.read().saved.values())

    assert send(key="é", code="Digit2") == ["b"]  # French
    assert send(key="я", code="KeyZ", ctrlKey=True) == []  # Russian
    assert send(key="y", code="KeyZ", ctrlKey=True) == ["b"]  # German
    assert send(key="Process", code="Digit1", keyCode=229) == ["b"]
    for kind, text in (("compositionstart", ""), ("compositionupdate", "へんきん"), ("compositionupdate", "返金")):
        user.page.dispatch_event("#search", kind, {"data": text})
        user.page.locator("#search").evaluate("(box, text) => { box.value = text; box.oninput(); }", text)
        assert send(key="1", code="Digit1", isComposing=True) == send(key="Enter", isComposing=True) == ["b"]
    user.page.dispatch_event("#search", "compositionend", {"data": "返金"})
    assert send(key="Enter", keyCode=229) == ["b"] and send(key="Enter") == ["b", "返金"]


def test_a_drag_may_end_on_a_spans_tag(start):
    user = start(["person", "city"], ["Sarah Connor went to Lima"], kind="spans")
    user.press("Home", "ArrowRight", "1", "End", "2")
    first, tag = (user.page.locator(each).first.bounding_box() for each in ("#text span", "mark button"))
    user.page.mouse.move(first["x"] + 2, first["y"] + 9)
    user.page.mouse.down()
    user.page.mouse.move(tag["x"] + 4, tag["y"] + 5, steps=5)
    user.page.mouse.up()
    user.press("1")
    assert user.chosen == ["Sarah Connor: person", "Lima: city"]


def test_arrows_move_by_line_and_follow_the_direction_of_the_text(start):
    user = start(["x"], ["one two\nthree four\n" + "שלום לך עולם"], kind="spans")
    seen = []
    for key in ("ArrowDown", "ArrowRight", "ArrowDown", "End", "ArrowRight", "ArrowLeft", "Home"):
        user.press(key)
        seen += user.sees(".selected")
    assert seen == ["one", "two", "four", "עולם", "לך", "עולם", "one"]


def test_a_second_tap_extends_a_selection_and_a_tap_on_it_ends_it(start):
    user = start(["x"], ["one two three"], kind="spans")
    for word in ("one", "one", "two", "three"):
        user.page.dispatch_event(f"#text span:text-is('{word}')", "pointerup", {"pointerType": "touch"})
    assert "".join(user.page.locator(".selected").all_text_contents()) == "two three"


@pytest.mark.parametrize(("width", "height"), [(740, 340), (1093, 525), (360, 640)])
def test_a_short_window_keeps_the_text_the_classes_and_the_buttons(start, width, height):
    user = start([name + " with_a_very_long_name_that_goes_on" for name in MANY], ["Hi team,\n\n" + "A line.\n" * 40])
    user.page.set_viewport_size({"width": width, "height": height})
    for selector in ("#more", "#choices button >> nth=0", "#skip"):
        expect(user.page.locator(selector)).to_be_in_viewport(ratio=0.6)
    assert user.page.evaluate("[document.documentElement, choices].every(node => node.scrollWidth <= node.clientWidth)")
    assert user.page.locator("#text").bounding_box()["height"] > 80
    user.page.locator("#text").evaluate("node => node.scrollTo(0, 9999)")
    expect(user.page.locator("#more")).to_be_hidden()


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
