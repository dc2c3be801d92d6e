"""The labelling page, in a real Chromium, against the real command."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright
from tiny import CODES, coded

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM and "CI" not in os.environ, reason="needs chromium on PATH"),
]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def labelling(browser, model_folder, tmp_path):
    @contextmanager
    def start(texts, *flags):
        pd.DataFrame({"text": texts}).to_csv(tmp_path / "in.csv", index=False)
        command = [
            sys.executable,
            "-m",
            "batchicl",
            "label",
            "in.csv",
            "--output=labels.jsonl",
            "--no-browser",
            f"--model={model_folder}",
        ]
        environment = os.environ | {"HF_ASSETS_CACHE": str(tmp_path / "assets")}
        with subprocess.Popen(
            [*command, *flags], cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                url, page, faults = process.stderr.readline().split()[2].rstrip(","), browser.new_page(), []
                page.on("pageerror", lambda error: faults.append(error))
                page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
                page.goto(url)
                expect(page.locator("#place")).to_contain_text("Row")
                yield page
                assert faults == []
            finally:
                process.kill()

    return start


def saved(folder):
    return [json.loads(line) for line in (folder / "labels.jsonl").read_text().splitlines()]


def type_class(page, name):
    page.keyboard.press("/")
    page.keyboard.type(name)
    page.keyboard.press("Enter")


def test_labelling_by_keyboard_alone_until_the_model_helps(labelling, tmp_path):
    texts, labels = coded(80)
    label_of = {f"<img src=x> {text}": label for text, label in zip(texts, labels, strict=True)}
    with labelling(list(label_of)) as page:
        for count in range(1, 16):
            type_class(page, label_of[page.locator("#text").inner_text().strip()])
            expect(page.locator("#total")).to_contain_text(f"{count} labelled")
        expect(page.locator("#status")).to_have_text("Learned from 15 labels", timeout=120_000)
        expect(page.locator("#estimate")).to_contain_text("% to ")
        skipped = page.locator("#place").inner_text()
        page.keyboard.press("s")
        expect(page.locator("#place")).not_to_have_text(skipped)
        expect(page.locator("#choices button").first).to_contain_text(
            label_of[page.locator("#text").inner_text().strip()]
        )
        page.keyboard.press("1")
        expect(page.locator("#total")).to_contain_text("16 labelled")
        page.reload()
        expect(page.locator("#total")).to_contain_text("16 labelled")
        page.keyboard.press("u")
        expect(page.locator("#total")).to_contain_text("15 labelled")
        page.locator("#classes button", has_text="login").press("Enter")
        page.keyboard.type("Billing")
        page.keyboard.press("Enter")
        expect(page.locator("#classes button")).to_have_count(len(CODES) - 1)
    *records, last = saved(tmp_path)
    assert [record["label"] for record in records] == [
        label_of[record["text"]].replace("login", "billing") for record in records
    ]
    assert (len(records), last["status"]) == (15, "skipped")


def test_several_labels(labelling, tmp_path):
    with labelling(["one", "two"], "--kind=multi_label", "--classes", "a", "b", "c") as page:
        for key in ("1", "2", "3", "2", "Enter"):
            page.keyboard.press(key)
        expect(page.locator("#total")).to_contain_text("1 labelled")
        page.keyboard.press("0")
        expect(page.locator("#text")).to_have_text("Every text has been labelled.")
    assert [record["label"] for record in saved(tmp_path)] == [["a", "c"], []]


def test_spans_by_mouse_and_keyboard_count_characters_as_python_does(labelling, tmp_path):
    text = "\N{AIRPLANE DEPARTURE} Ana Ruiz\r\nleft Oslo"
    with labelling([text], "--kind=spans", "--classes", "name") as page:
        for key in ("ArrowRight", "ArrowRight", "Shift+ArrowRight", "1"):
            page.keyboard.press(key)
        expect(page.locator("mark")).to_have_text("Ana Ruiz")
        box = page.locator("#text p").bounding_box()
        page.mouse.dblclick(box["x"] + 65, box["y"] + box["height"] - 12)
        type_class(page, "city")
        expect(page.locator("mark")).to_have_count(2)
        page.keyboard.press("Enter")
        expect(page.locator("#total")).to_contain_text("1 labelled")
    assert [(text[span["start"] : span["end"]], span["label"]) for span in saved(tmp_path)[0]["label"]] == [
        ("Ana Ruiz", "name"),
        ("Oslo", "city"),
    ]
