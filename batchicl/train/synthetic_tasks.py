"""Topic tasks whose labels are arbitrary tags, so that only the examples can tell what a label means."""

import random
from itertools import permutations

from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.task.kinds import KINDS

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
CLASSES = 3


def synthetic_tasks(count: int, validation: bool) -> list[TaskData]:
    """Tasks to validate on share no topic and no tag with those to train on."""
    topics, tags = (part[validation::2] for part in (_TOPICS, _TAGS.split()))
    tasks = []
    for number in range(count):
        chance = random.Random(name := f"synthetic {'validation' if validation else 'training'} {number}")
        classes = list(zip(chance.sample(topics, CLASSES), chance.sample(tags, CLASSES), strict=True))
        parts = []
        for half in slice(3), slice(3, None):  # the test rows have other words
            lists = [(words, tag) for topic, tag in classes for words in permutations(topic.split()[half])]
            rows = [(chance.choice(_FRAMES).format("{}, {} and {}".format(*words)), tag) for words, tag in lists]
            parts.append(Rows([{"text": text} for text, _ in rows], [tag for _, tag in rows]))
        tasks.append(TaskData(name, KINDS["classification"], None, None, train=parts[0], test=parts[1]))
    return tasks
