"""A student and a cascade against their teacher, and against scikit-learn on the same labels.

python benchmarks/students.py DATA/eval/sst2 DATA/bulk/report/sst2.txt --million
"""

import argparse
import csv
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sentence_transformers import SentenceTransformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer

from batchicl import AutoBatchICL, Student
from batchicl.data.tasks import TaskData
from batchicl.options import DEFAULT_MODEL
from batchicl.student import cascade, distillation
from batchicl.student.student import StudentPredictor
from batchicl.student.teacher import Teacher


def rate(predict, texts):
    start = time.perf_counter()
    predict(texts)
    return len(texts) / (time.perf_counter() - start)


def peers():
    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True)
    features = {"TF-IDF": make_union(words, characters), "MiniLM": FunctionTransformer(encoder.encode)}
    return {name: make_pipeline(each, LogisticRegression(C=20, max_iter=300)) for name, each in features.items()}


def million(student, texts):
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), pd.Series(texts).sample(10**6, replace=True, random_state=0)
        student.save_pretrained(folder / "student")
        pd.DataFrame({"text": [f"{text} {n}" for n, text in enumerate(rows)]}).to_csv(
            folder / "in.csv", index_label="id"
        )
        start = time.perf_counter()
        with (folder / "in.csv").open(newline="") as source, (folder / "copy.csv").open("w", newline="") as target:
            csv.writer(target).writerows(csv.reader(source))
        copied = time.perf_counter()
        # Through a small process, because a child's peak memory starts at its parent's.
        code = "import subprocess as s, sys, resource as r; s.run(sys.argv[1:], check=True); print(r.getrusage(-1)[2])"
        job = ["-m", "batchicl", "predict", "--model", "student", "--input", "in.csv", "--output", "out.csv", "--quiet"]
        peak = int(subprocess.check_output([sys.executable, "-c", code, sys.executable, *job], cwd=folder)) / 1024
        return {"million, s": time.perf_counter() - copied, "copying it, s": copied - start, "million, MB": peak}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task")
    parser.add_argument("texts", type=Path, help="unlabelled, one a line")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--shots", type=int, default=8)
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--answers", type=int, default=distillation.ANSWERS)
    parser.add_argument("--agreement", type=float, default=0.95)
    parser.add_argument(
        "--million", action="store_true", help="also time batchicl predict on a million rows, with the linear student"
    )
    flags = parser.parse_args()
    task, texts = TaskData.load(flags.task), flags.texts.read_text().splitlines()
    examples, test = task.draw(flags.shots, 0), task.test.first(flags.rows)
    model = AutoBatchICL.from_pretrained(flags.model, progress=False).fit(
        examples.texts, examples.labels, **task.fit_options
    )
    fit, truth = model.predictor_, np.array(test.labels)
    teacher, file, queries = (
        Teacher(fit),
        fit.task.read_texts(texts),
        fit.task.read_texts(test.texts),
    )
    student = Student(distillation.distill(teacher, distillation.pool_of(file), flags.answers))
    taught = sorted(teacher.asked)
    record = student.predictor_.record.model_copy(update={"encoder_share": 0.0})
    linear = Student(
        StudentPredictor(student.predictor_.model, record, student.predictor_.task, student.predictor_.base_model)
    )

    sample = cascade.drawn(lambda: file, cascade.sample_size(flags.agreement), "")
    threshold = cascade.Cascade(student.predictor_, teacher, sample, flags.agreement).threshold
    is_sure = student.predictor_.predict(file).margins > threshold
    spared = np.mean([sure and text not in teacher.asked for sure, text in zip(is_sure, file, strict=True)])
    # The cascade's answers follow from the two models', so the LM reads each test row once.
    slow, quick = teacher(queries).labels(model.classes_), student.predict(queries)
    is_sure = student.predictor_.predict(queries).margins > threshold
    mixed = np.where(is_sure, quick, slow)
    shares = {
        "teacher": slow == truth,
        "student": quick == truth,
        "linear student": linear.predict(queries) == truth,
        "agreement": quick == slow,
        "cascade": mixed == truth,
    }
    shares |= {
        "cascade's agreement": mixed == slow,
        "file never at the LM": spared,
        "new rows never at the LM": is_sure,
    }
    found = {name: 100 * np.mean(values) for name, values in shares.items()} | {"LM answers": len(taught)}
    found |= {
        "teacher, texts/s": rate(model.predict, texts[:: len(texts) // 40]),
        "student, texts/s": rate(student.predict, texts[:2000]),
        "linear student, texts/s": rate(linear.predict, texts),
    }
    own, said = [text for (text,) in fit.task.texts], teacher(taught).labels(model.classes_)
    sources = {
        "user's": (own, examples.labels),
        "teacher's": (own + [text for (text,) in taught], [*examples.labels, *said]),
    }
    for name, peer in peers().items():
        for source, rows in sources.items():
            found[f"{name} on the {source}"] = 100 * peer.fit(*rows).score([text for (text,) in queries], truth)
        found[f"{name}, texts/s"] = rate(peer.predict, texts if name == "TF-IDF" else texts[:300])
    found |= million(linear, texts) if flags.million else {}
    print(pd.Series(found, name=task.name).to_markdown(floatfmt=".1f"))


if __name__ == "__main__":
    main()
