"""The conditions of real files. Each turns a clean, labelled task into a file to learn from, and rows to test on."""

import html
import random
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, partial

from boilerplate import BOILERPLATE, NAMES

from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData

# The rows of a clean file, of a file with unequal classes, and the real rows of a file that has others too.
CLEAN_ROWS, UNEQUAL_ROWS, REAL_ROWS = 400, 200, 150
# The least test rows of the class that is made big, and of the one that is made rare.
BIG_TEST_ROWS, RARE_TEST_ROWS = 100, 40
CITIES = ["Leeds", "Austin", "Perth", "Dublin", "Tampa", "Lyon", "Osaka", "Quito"]
NOTICES = [
    "Payment {number} failed",
    "Your order {number} has left our depot in {city}, {name}.",
    "Automatic reply: {name} is out of the office until {day} May.",
]
NON_ANSWERS = ["n/a", "N/A", "-", ".", "none", "None.", "No comment", "nothing", "Don't know", "-99", "?", "na", "..."]
COPIES = ["{text}", "{text}", "Re: {text}", "{text} (ticket {number})", "{text}!!"]
MAIL = '<div dir="ltr"><p class="MsoNormal"><span style="font-size:11pt;color:#1f497d">{}&nbsp;</span></p></div>'


@dataclass(frozen=True)
class Trial:
    """What a model is given, and what it is judged on."""

    examples: Rows
    file: list[dict[str, str]]
    test: Rows
    """Real rows, of which many are in the file, as when a user labels the file that they fitted on."""
    shares: dict[str, float]
    """Each class's share of the real rows. The test rows are weighted to match."""


@dataclass(frozen=True)
class Draw:
    """One set of examples of a task, with the other rows from which files are made."""

    task: TaskData
    shots: int
    off_topic: list[str]
    foreign: Rows
    """Texts in another language. Those with one of the task's labels are preferred, and are tested too."""

    @cached_property
    def examples(self):
        return self.task.draw(self.shots, seed=self.shots)

    @cached_property
    def rows(self):
        """Distinct rows that are no examples, in the source's shares."""
        rows = Rows.join([self.task.test, self.task.train])
        distinct = {tuple(text.values()): at for at, text in enumerate(rows.texts) if text not in self.examples.texts}
        return rows.take(distinct.values())

    @cached_property
    def big_and_rare(self):
        """Two classes, which differ from draw to draw."""
        classes = self.examples.classes()
        random.Random(self.task.name).shuffle(classes)
        turn = self.shots.bit_length()
        return classes[turn % len(classes)], classes[(turn + 1) % len(classes)]

    def chance(self):
        return random.Random(f"{self.task.name} {self.shots}")

    def first_of_each(self, counts):
        left = Counter(counts)
        chosen = []
        for at, label in enumerate(self.rows.labels):
            left[label] -= 1
            if left[label] >= 0:
                chosen.append(at)
        return self.rows.take(chosen)

    def as_text(self, value):
        return dict.fromkeys(self.rows.texts[0], value)

    def natural(self, rows, others=()):
        """A trial whose file has the first rows as they come, and then the `others`."""
        counts = Counter(self.rows.first(CLEAN_ROWS).labels)
        shares = {label: count / counts.total() for label, count in counts.items()}
        big, rare = self.big_and_rare
        test = self.first_of_each(counts | Counter({big: BIG_TEST_ROWS, rare: RARE_TEST_ROWS}))
        return Trial(self.examples, [*self.rows.first(rows).texts, *map(self.as_text, others)], test, shares)

    def shares_with(self, label, share):
        """One class has this share, and the others have equal ones."""
        classes = self.examples.classes()
        return {each: share if each == label else (1 - share) / (len(classes) - 1) for each in classes}

    def unequal(self, shares, rows):
        counts = {label: max(round(share * rows), 1) for label, share in shares.items()}
        return replace(self.natural(0), file=self.first_of_each(counts).texts, shares=shares)

    def dressed(self, dress):
        """A trial in which the last field of every row, in the file and in the test, has been through `dress`."""
        rows = self.rows.first(REAL_ROWS)
        field = list(rows.texts[0])[-1]
        texts = [text | {field: dress(text[field])} for text in rows.texts]
        return replace(self.natural(0), file=texts, test=Rows(texts, rows.labels))


def clean(draw, rows=CLEAN_ROWS):
    return draw.natural(rows)


def one_big_class(draw, rows=UNEQUAL_ROWS):
    return draw.unequal(draw.shares_with(draw.big_and_rare[0], 0.9), rows)


def one_rare_class(draw):
    return draw.unequal(draw.shares_with(draw.big_and_rare[1], 0.02), UNEQUAL_ROWS)


def next_month(draw):
    """The file has one big class, but by the time of the test another has taken its place."""
    return replace(one_big_class(draw), shares=draw.shares_with(draw.big_and_rare[1], 0.6))


def sorted_by_class(draw):
    rows = draw.rows.first(CLEAN_ROWS)
    return replace(clean(draw), file=rows.take(sorted(range(len(rows)), key=rows.labels.__getitem__)).texts)


def notices(draw):
    chance = draw.chance()
    forms = chance.sample(NOTICES, 2)
    return draw.natural(REAL_ROWS, [_fill(chance.choice(forms), chance) for _ in range(REAL_ROWS)])


def copies(draw):
    """Half of the file is three of its texts, sent again and again with small changes."""
    chance = draw.chance()
    sent = [list(text.values())[-1] for text in draw.rows.first(3).texts]
    return draw.natural(
        REAL_ROWS, [_fill(chance.choice(COPIES), chance, chance.choice(sent)) for _ in range(REAL_ROWS)]
    )


def non_answers(draw):
    return draw.natural(REAL_ROWS, draw.chance().choices(NON_ANSWERS, k=REAL_ROWS))


def off_topic(draw):
    return draw.natural(REAL_ROWS, draw.off_topic[:REAL_ROWS])


def footers(draw):
    """Every row has one of two kinds of boilerplate, which the examples lack."""
    chance = draw.chance()
    forms = chance.sample(list(BOILERPLATE.values()), 2)
    return draw.dressed(lambda text: _fill(chance.choice(forms), chance, text, chance.choice(draw.off_topic[:10])))


def html_bodies(draw):
    return draw.dressed(lambda text: MAIL.format(html.escape(text)))


def another_language(draw):
    """A quarter of the file is in another language."""
    classes, foreign = draw.examples.classes(), draw.foreign
    labelled = foreign.take(at for at, label in enumerate(foreign.labels) if label in classes)
    chosen = (labelled or foreign).first(REAL_ROWS // 3)
    texts = [draw.as_text(value) for text in chosen.texts for value in text.values()]
    real = draw.rows.first(REAL_ROWS)
    test = Rows.join([real, Rows(texts, chosen.labels)]) if labelled else real
    return replace(draw.natural(0), file=real.texts + texts, test=test)


def wrong_labels(draw):
    """A tenth of the examples, and at least one, have a wrong label."""
    examples = draw.examples.mislabelled(max(0.1, 1 / len(draw.examples)), draw.chance())
    return replace(draw.natural(UNEQUAL_ROWS), examples=examples, test=draw.rows.first(UNEQUAL_ROWS))


def names_only(draw, condition=clean):
    """There are no examples, so the model knows the classes by their names alone."""
    trial = condition(draw, UNEQUAL_ROWS)
    test = draw.first_of_each(Counter(draw.rows.first(UNEQUAL_ROWS).labels) | Counter(trial.shares.keys()))
    return replace(trial, examples=Rows([], []), test=test)


def _fill(form, chance, text="", other=""):
    values = {"number": chance.randint(10_000, 99_999), "day": chance.randint(1, 28), "city": chance.choice(CITIES)}
    return form.format(text=text, other=other, name=chance.choice(NAMES), **values)


CONDITIONS = {
    "clean": clean,
    "one class at 90%": one_big_class,
    "90%, 100 rows": partial(one_big_class, rows=100),
    "a class at 2%": one_rare_class,
    "next month": next_month,
    "sorted": sorted_by_class,
    "notices": notices,
    "copies": copies,
    "non-answers": non_answers,
    "off topic": off_topic,
    "footers": footers,
    "HTML": html_bodies,
    "another language": another_language,
    "wrong labels": wrong_labels,
    "names only": names_only,
    "names only, 90%": partial(names_only, condition=one_big_class),
    "30 rows": partial(clean, rows=30),
    "100 rows": partial(clean, rows=100),
    "1,000 rows": partial(clean, rows=1_000),
}
