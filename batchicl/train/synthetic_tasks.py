"""Topic tasks whose labels are arbitrary tags, so that only the examples can tell what a label means."""

import random
from itertools import permutations

from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.task.kinds import KINDS

# Each topic has six words, of which the first half makes training rows and the second half test rows.
_TOPICS = (
    "apples pears grapes plums cherries lemons",
    "trucks buses bicycles trains taxis scooters",
    "violins drums flutes guitars trumpets pianos",
    "hammers saws drills pliers wrenches chisels",
    "shirts socks jackets scarves trousers gloves",
    "wolves bears foxes tigers otters zebras",
    "doctors lawyers plumbers teachers nurses pilots",
    "storms floods blizzards droughts frosts gales",
    "tennis rugby hockey golf cricket boxing",
    "Peru Kenya Norway Japan Canada Egypt",
    "sofas desks beds shelves stools wardrobes",
    "algebra biology history physics grammar geology",
)
_TAGS = "alpha bravo delta echo red green blue gold north south east west one two three four"
_FRAMES = "We talked about {}.", "A note on {}.", "She asked about {}.", "What do you know of {}?", "More on {} later."
WORDS_PER_TEXT = 3
# Few classes keep an episode cheap. The number is a rough choice, not tuned.
CLASSES = 3


def synthetic_tasks(count: int, validation: bool) -> list[TaskData]:
    """Make `count` tasks. Validation tasks share no topic and no tag with training tasks."""
    purpose = "validation" if validation else "training"
    first = 1 if validation else 0
    topics = _TOPICS[first::2]
    tags = _TAGS.split()[first::2]
    tasks = []
    for number in range(count):
        name = f"synthetic {purpose} {number}"
        chance = random.Random(name)
        chosen_topics = chance.sample(topics, CLASSES)
        chosen_tags = chance.sample(tags, CLASSES)
        words_of = {tag: topic.split() for tag, topic in zip(chosen_tags, chosen_topics, strict=True)}
        train = _rows({tag: words[:WORDS_PER_TEXT] for tag, words in words_of.items()}, chance)
        test = _rows({tag: words[WORDS_PER_TEXT:] for tag, words in words_of.items()}, chance)
        tasks.append(TaskData(name, KINDS["classification"], None, None, train=train, test=test))
    return tasks


def _rows(words_of: dict[str, list[str]], chance: random.Random) -> Rows:
    """Return a row for each order of each tag's three words, in a random frame."""
    texts = []
    labels = []
    for tag, words in words_of.items():
        for first, second, third in permutations(words):
            frame = chance.choice(_FRAMES)
            texts.append({"text": frame.format(f"{first}, {second} and {third}")})
            labels.append(tag)
    return Rows(texts, labels)
