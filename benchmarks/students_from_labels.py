"""A student from labels: its accuracy against TF-IDF on a task, or its time and memory on made-up rows.

python benchmarks/students_from_labels.py DATA/metatrain/clinc_domain DATA/metatrain/customer_reviews
python benchmarks/students_from_labels.py --rows 200000
"""

import argparse
import resource
import string
import time

import numpy as np
from peers import joined
from students import tfidf

from batchicl import AutoBatchICL, Student
from batchicl.data.tasks import TaskData
from batchicl.options import DEFAULT_MODEL

# A made-up row has this many words of a vocabulary that follows Zipf's law, and two words that show its class.
WORDS_A_ROW = 8
VOCABULARY = 50_000
CLASSES = 10
WORDS_A_CLASS = 300
# This share of the made-up labels is drawn at random, so that no accuracy can be above 91%.
NOISE = 0.1


def made_up(rows):
    chance = np.random.default_rng(0)
    letters = list(string.ascii_lowercase)
    words = np.array(["".join(chance.choice(letters, size)) for size in chance.integers(2, 9, VOCABULARY)], object)
    shares = 1 / np.arange(10, VOCABULARY + 10)
    classes = chance.integers(CLASSES, size=rows)
    cues = VOCABULARY - 1 - classes[:, None] * WORDS_A_CLASS - chance.integers(WORDS_A_CLASS, size=(rows, 2))
    others = chance.choice(VOCABULARY, (rows, WORDS_A_ROW), p=shares / shares.sum())
    texts = list(map(" ".join, words[chance.permuted(np.hstack([cues, others]), axis=1)]))
    return texts, np.where(chance.random(rows) < NOISE, chance.integers(CLASSES, size=rows), classes)


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def compare(task, model, fine_tune):
    train, test = task.train, task.test
    peer = tfidf().fit(joined(train.texts), train.labels)
    found = {"TF-IDF": (peer.classes_, peer.predict_proba(joined(test.texts)))}
    student = Student.from_labels(train.texts, train.labels, base_model=model, fine_tune=fine_tune, progress=False)
    found["student"] = student.classes_, student.predict_proba(test.texts)
    print(f"{task.name}: {student}")
    for name, (classes, probabilities) in found.items():
        is_true = np.array(test.labels, object)[:, None] == classes
        accuracy = is_true[np.arange(len(test)), probabilities.argmax(1)].mean()
        print(
            f"  {name}: accuracy {accuracy:.1%}, mean confidence {probabilities.max(1).mean():.1%}, log loss "
            f"{-np.log(probabilities[is_true]).mean():.3f}, worst share off by "
            f"{np.abs(probabilities.mean(0) - is_true.mean(0)).max():.1%}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--rows", type=int, nargs="+", default=[], help="numbers of made-up rows, from the smallest")
    parser.add_argument("--fine-tune", action="store_true", help="allow the encoder on the tasks")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    flags = parser.parse_args()
    model = AutoBatchICL.from_pretrained(flags.model, progress=False)
    for name in flags.tasks:
        compare(TaskData.load(name), model, flags.fine_tune)
    for rows in flags.rows:
        texts, labels = made_up(rows)
        start = time.process_time()
        student = Student.from_labels(texts, labels, base_model=model, fine_tune=False, progress=False)
        print(f"{student} {time.process_time() - start:.0f} CPU seconds, and a peak of {peak_gigabytes():.2f} GB.")


if __name__ == "__main__":
    main()
