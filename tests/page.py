"""The labelling page on loopback, with no LM, and a user at it in a real browser."""

import json
import threading
from argparse import Namespace
from contextlib import ExitStack

import uvicorn
from playwright.sync_api import expect

from batchicl.app.labelling.labels_file import LabelsFile
from batchicl.app.labelling.routes import application
from batchicl.app.labelling.session import Session
from batchicl.app.serving.listening import listening

# The page refuses an answer that comes too soon to have read the text. Here its clock moves only when it is told to.
STOPPED_CLOCK = "window.now = 0; performance.now = () => window.now"
TEXTS = [f"<img src=x> Ana Ruiz left Oslo on day {n}." for n in range(40)]


def open_session(folder, classes=(), known=None, **flags):
    defaults = {"input": str(folder / "in.csv"), "output": folder / "labels.jsonl"}
    flags = Namespace(**dict.fromkeys(["text_column", "encoding", "kind"]) | {"check": False} | defaults | flags)
    return Session(LabelsFile.open(flags, verbatim=True, known=known), classes)


def records(folder):
    path = folder / "labels.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


class User:
    def __init__(self, page, folder):
        self.page, self.folder, self.running, self.faults = page, folder, ExitStack(), []
        page.add_init_script(STOPPED_CLOCK)
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on("request", lambda request: "//127.0.0.1:" in request.url or self.faults.append(request.url))

    def start(self, classes=(), **flags):
        """Or start again."""
        self.running.close()
        self.session = open_session(self.folder, classes, **flags)
        listener, url = self.running.enter_context(listening("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(application(self.session, "secret"), log_level="warning"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        self.running.callback(thread.join)
        self.running.callback(setattr, server, "should_exit", True)
        self.page.goto(f"{url}/secret/")
        return self.read()

    def reload(self):
        self.page.reload()
        return self.read()

    def read(self, milliseconds=1_000):
        expect(self.page.locator("body")).to_have_attribute("aria-busy", "false")
        self.page.evaluate(f"window.now += {milliseconds}")
        return self

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.read()

    def type(self, name, key="Enter"):
        self.page.keyboard.type(name)
        self.press(key)

    def click(self, selector, **options):
        self.page.locator(selector).first.click(**options)
        self.read()

    def open(self, words):
        """Open the one answer that has these words."""
        self.click("#tabs button:has-text('Review')")
        self.page.fill("#search", words)
        expect(self.page.locator("#answers > small")).to_have_text("1 found")
        self.press("Enter")

    @property
    def chosen(self):
        return [chip.removesuffix(" \N{MULTIPLICATION SIGN}") for chip in self.sees("#chosen .own")]

    def sees(self, selector):
        return self.page.locator(selector).all_inner_texts()

    @property
    def text(self):
        return self.page.locator("#text").inner_text().strip()

    @property
    def message(self):
        return self.page.locator("#message").inner_text()

    @property
    def saved(self):
        return {row["text"].strip(): row["status"] or row["label"] for row in records(self.folder)}
