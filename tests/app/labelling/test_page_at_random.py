"""A user does things on the page at random, and a plain model keeps what they meant."""

import random
from copy import deepcopy
from dataclasses import dataclass, field

import pytest
from page import records

from batchicl.app.labelling.session import TopicCard

pytestmark = pytest.mark.slow
WORDS = ["Ana", "Ruiz", "left", "Oslo"]
TEXTS = [f"{' '.join(WORDS)} day{number:02}" for number in range(90)]
NONE, SKIPPED = ["none fits"], ["skipped"]


@dataclass
class Meant:
    """Texts have lists of marks, as the page words them."""

    classes: list = field(default_factory=lambda: ["a", "b", "c"])
    answers: dict = field(default_factory=dict)
    drafts: dict = field(default_factory=dict)
    unticked: set = field(default_factory=set)


class Player:
    def __init__(self, user, kind):
        self.user, self.kind, self.chance, self.meant = user, kind, random.Random(1), Meant()
        self.done, self.undone = [], []
        self.offer_topics()

    def offer_topics(self):
        keys = list(self.user.session.file.rows)
        self.user.session.topics = [TopicCard([str(at)], 0.1, keys[at::12][1:4]) for at in (1, 2, 3, 5, 6, 7)]
        self.user.reload()  # rather than wait for a poll

    @property
    def text(self):
        return self.user.page.locator("#text").text_content()

    def screen(self):
        path = self.user.folder / "labels.jsonl"
        classes = self.user.page.locator("#choices button").all_text_contents()
        return self.text, self.user.chosen, classes, path.read_bytes() if path.exists() else b""

    def begin_step(self):
        self.done.append((deepcopy(self.meant), self.screen()))
        self.undone = []

    def save(self, text, marks, *keys):
        self.begin_step()
        self.meant.answers[text] = marks
        self.meant.drafts.pop(text, None)
        self.user.press(*keys)

    def mark(self):
        text, marks, key, word = self.text, self.user.chosen, self.chance.randrange(3), self.chance.randrange(4)
        name = self.meant.classes[key]
        if self.kind == "classification":
            return self.save(text, [name], str(key + 1))
        keys = [str(key + 1)]
        wanted = sorted({*marks} ^ {name})
        if self.kind == "spans":
            new = f"{WORDS[word]}: {name}"
            keys = ["Home", *["ArrowRight"] * word, "Delete" if new in marks else keys[0]]
            wanted = sorted([mark for mark in marks if not mark.startswith(WORDS[word])] + [new] * (new not in marks))
        self.begin_step()
        self.meant.drafts[text] = wanted
        self.user.press(*keys)

    def is_changed(self):
        saved = self.meant.answers.get(self.text)
        return sorted(self.user.chosen) != ([] if saved in (None, NONE, SKIPPED) else saved)

    def accept(self):
        if self.is_changed():
            self.save(self.text, sorted(self.user.chosen) or NONE, "Enter")
        else:
            self.user.press("Enter")

    def dismiss(self):
        key, answer = self.chance.choice([("0", NONE), ("-", SKIPPED)])
        if key == "-" and self.text in self.meant.answers:
            self.keep(key)
        elif self.is_changed() and self.user.chosen and self.kind != "classification":
            self.user.press(key)  # which would lose the marks, and is refused
        else:
            self.save(self.text, answer, key)

    def keep(self, key="Escape"):
        if self.text in self.meant.answers and self.is_changed():
            self.begin_step()
            self.meant.drafts.pop(self.text, None)
        self.user.press(key)

    def open(self):
        if self.meant.answers:
            text = self.chance.choice(sorted(self.meant.answers))
            self.user.open(text)
            assert self.text == text

    def rename(self):
        key = self.chance.randrange(3)
        old, new = self.meant.classes[key], f"n{self.chance.randrange(10**6)}"
        self.begin_step()
        self.meant.classes[key] = new
        for marks in (*self.meant.answers.values(), *self.meant.drafts.values()):
            renamed = [mark.removesuffix(old) + new if mark.split(": ")[-1] == old else mark for mark in marks]
            if renamed != marks:
                marks[:] = sorted(renamed)
        self.user.click(f"#classes button:has(span:text-is('{old}'))")
        self.user.type(new)

    def use_topics(self):
        if self.kind == "spans":
            return
        screen = self.screen()
        self.user.click("#topics-tab")
        self.user.read()
        if cards := self.user.page.locator("#topics form").all():
            card = self.chance.choice(cards)
            texts = card.locator("label").all_inner_texts()
            ticked = [text for text in texts if text not in self.meant.unticked]
            assert card.locator("label:has(:checked)").all_inner_texts() == ticked
            self.done.append((deepcopy(self.meant), screen))
            self.undone = []
            if ticked and self.chance.random() < 0.4:
                self.meant.answers |= {text: self.meant.classes[:1] for text in ticked}
                self.meant.drafts = {text: marks for text, marks in self.meant.drafts.items() if text not in ticked}
                card.locator("[name=name]").fill(self.meant.classes[0])
                self.user.press("Enter")
            else:
                self.meant.unticked ^= {texts[0]}
                card.locator("label").first.click()
        self.user.read().click("#tabs button")

    def undo(self):
        here = deepcopy(self.meant), self.screen()
        there = self.done.pop() if self.done else here
        if there is not here:
            self.undone.append((there, here))
        self.go(there, "Control+z")

    def redo(self):
        if not self.undone:
            return self.go((self.meant, self.screen()), "Control+y")
        before, after = self.undone.pop()
        self.done.append(before)
        self.go(after, "Control+y")

    def undo_and_redo(self):
        if self.done:
            self.undo()
            self.redo()

    def go(self, moment, key):
        self.user.press(key)
        if self.user.page.get_attribute("body", "data-view") != "label":
            self.user.click("#tabs button")
        self.meant = deepcopy(moment[0])
        assert self.screen() == moment[1]

    def look_around(self):
        screen = self.screen()
        self.user.click("#tabs button:has-text('Review')")
        self.user.reload()
        assert self.screen() == screen

    def restart(self):
        self.user.start(["a", "b", "c"])
        self.offer_topics()
        self.done, self.undone, self.meant.drafts, self.meant.unticked = [], [], {}, set()

    def check(self):
        assert dict(map(in_words, records(self.user.folder))) == self.meant.answers
        if self.text in self.meant.drafts:
            assert sorted(self.user.chosen) == self.meant.drafts[self.text]
        elif self.text in self.meant.answers:
            assert not self.is_changed()


def in_words(record):
    label = record["label"]
    marks = [
        mark if isinstance(mark, str) else f"{record['text'][mark['start'] : mark['end']]}: {mark['label']}"
        for mark in ([label] if isinstance(label, str) else label or ())
    ]
    return record["text"], sorted(marks) or [record["status"] or "none fits"]


@pytest.mark.parametrize("kind", ["classification", "multi_label", "spans"])
def test_the_file_and_the_screen_are_always_what_the_user_meant(start, kind):
    player = Player(start(["a", "b", "c"], TEXTS, kind=kind), kind)
    weights = {"mark": 9, "accept": 4, "dismiss": 2, "keep": 1, "open": 2, "rename": 1, "use_topics": 2}
    weights |= {"undo": 5, "redo": 2, "undo_and_redo": 2, "look_around": 1, "restart": 0.5}
    moves = player.chance.choices(list(weights), list(weights.values()), k=110)
    for move in [*moves[:70], "restart", "undo", *moves[70:]]:
        getattr(player, move)()
        player.check()
    assert len(player.meant.answers) > 3 and set(weights) - {"restart"} <= set(moves)
