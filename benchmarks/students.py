"""A student against its teacher, and against TF-IDF and model2vec on the same answers.

python benchmarks/students.py DATA/eval/sst2 DATA/bulk/report/sst2.txt
"""

import argparse
import copy
import time
from pathlib import Path

import numpy as np
import pandas as pd
from million import make_rows
from peers import MINILM, joined
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline, make_union

from batchicl import AutoBatchICL
from batchicl.app.teaching import cascade, distillation
from batchicl.app.teaching.lm_teacher import LMTeacher
from batchicl.app.teaching.student_predictor import StudentPredictor
from batchicl.data.tasks import TaskData
from batchicl.options import DEFAULT_MODEL
from batchicl.task.languages import LanguageWatch

# The quick methods are timed on this many rows, which are made as those of million.py are. The slower ones get fewer.
QUICK_ROWS = 50_000
SLOW_ROWS = 3_000
# The peers get this many rows in a call, since model2vec is under half as quick with all of them at once.
PEER_ROWS = 5_000


def rate(predict, texts):
    """Return the texts that are answered in a second, by the time of all cores together."""
    predict(texts[:1])  # so that nothing is loaded while the clock runs
    start = time.process_time()
    predict(texts)
    return len(texts) / (time.process_time() - start)


def in_parts(predict):
    return lambda texts: [predict(texts[at : at + PEER_ROWS]) for at in range(0, len(texts), PEER_ROWS)]


def first_tier(student):
    """Return the student without its encoder, and without the words that it has met."""
    return StudentPredictor(copy.deepcopy(student.model), student.record, student.task, student.base_model)


def tfidf():
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True)
    return make_pipeline(make_union(words, characters), LogisticRegression(C=20, max_iter=300))


def peers():
    """model2vec's vectors are distilled from the encoder that the student fine-tunes."""
    from model2vec import StaticModel
    from model2vec.distill import distill
    from model2vec.train import StaticModelForClassification

    if not (folder := Path("runs/model2vec")).exists():
        distill(MINILM).save_pretrained(folder)
    return {
        "TF-IDF": tfidf(),
        "model2vec": StaticModelForClassification.from_static_model(model=StaticModel.from_pretrained(folder)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task")
    parser.add_argument("texts", type=Path, help="unlabelled, one a line")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--shots", type=int, default=8)
    parser.add_argument("--rows", type=int, default=250)
    parser.add_argument("--answers", type=int, default=distillation.ANSWERS)
    parser.add_argument("--agreement", type=float, help="also try a cascade")
    flags = parser.parse_args()
    task, texts = TaskData.load(flags.task), flags.texts.read_text().splitlines()
    examples, test = task.draw(flags.shots, 0), task.test.first(flags.rows)
    model = AutoBatchICL.from_pretrained(flags.model, progress=False)
    fit = model.fit(examples.texts, examples.labels, **task.fit_options).predictor_
    teacher, file, queries = LMTeacher(model), fit.task.read_texts(texts), fit.task.read_texts(test.texts)
    pool = distillation.pool_of(file)
    students = {
        name: distillation.distill(teacher, pool, flags.answers, name == "student") for name in ("student", "linear")
    }
    taught = sorted(teacher.asked)
    found = {"teacher": (teacher(queries).labels(model.classes_), rate(model.predict, texts[:: len(texts) // 30]))}
    rows = list(make_rows(texts, QUICK_ROWS))
    students["first tier"] = first_tier(students["student"])
    for name, student in students.items():
        student.languages = LanguageWatch(list)  # it looks at only the first 2,000 texts of a job, whatever its size
        timed = texts[-SLOW_ROWS:] if student.encoder else rows
        found[name] = student.predict(queries).labels(model.classes_), rate(student.predict, timed)
    labels = [*examples.labels, *teacher(taught).labels(model.classes_).tolist()]
    for name, peer in peers().items():
        peer.fit([text for (text,) in (*fit.task.texts, *taught)], labels)
        peer = peer.to_pipeline() if name == "model2vec" else peer
        found[name] = peer.predict(joined(test.texts)), rate(in_parts(peer.predict), rows)
    table = {name: [100 * np.mean(labels == np.array(test.labels)), speed] for name, (labels, speed) in found.items()}
    print(task.name, f"{len(taught):,} answers", sep=", ")
    print(pd.DataFrame(table, ["accuracy", "texts a second and core"]).to_markdown(floatfmt=".1f"))
    if flags.agreement:
        sample = cascade.draw_sample(lambda: file, cascade.sample_size(flags.agreement), "")
        is_sure = cascade.Cascade(students["student"], teacher, sample, flags.agreement)._is_sure
        spared = is_sure(students["student"].predict(queries))  # the teacher has answered these rows already
        agreed = ~spared | (found["student"][0] == found["teacher"][0])
        print(f"The cascade agrees on {agreed.mean():.1%}, and keeps {spared.mean():.0%} from the LM.")


if __name__ == "__main__":
    main()
