"""What the page is told of a session. The caller holds the session's lock."""

from collections import Counter
from itertools import islice
from typing import TYPE_CHECKING, Any

from batchicl.app.labelling.check_progress import describe_checks
from batchicl.app.summaries.topics.clusters import TYPICAL_TEXTS
from batchicl.data.labels_sheet import LABEL, name_row
from batchicl.task.span_words import words

if TYPE_CHECKING:
    from batchicl.app.labelling.session import Session

# Under Review, this is the status of a row on which the teacher and the model disagree.
DISPUTED = "disputed"


def describe_session(session: "Session") -> dict[str, Any]:
    """Return all that the page shows of a session, apart from the list of answers."""
    marking, answers = session.marking, session.answers
    counts = Counter(name for record in answers.values() for name in marking.names(record))
    classes = [
        {"name": name, "key": key, "count": counts[name]}
        for key, name in enumerate(session.classes.by_key, 1)
        if name is not None
    ]
    return {
        "kind": session.kind.name,
        "version": session.version,
        "file": session.file.path.name,
        "turn": session.turn,
        "item": session.desk.shown and _describe_row(session, session.desk.shown),
        "classes": classes,
        "counts": Counter(map(marking.status, answers.values())),
        "status": session.status,
        "notice": session.notice,
        "quality": session.quality,
        "has_topics": _has_topics(session),
        "topics": _describe_topics(session),
        "doubts": session.doubts,
        "disagreements": len(session.disagreements),
        "steps": session.history.count,
        "can_undo": bool(session.history.done),
        "can_redo": bool(session.history.undone),
    } | (describe_checks(marking, answers) if session.file.draws else {})


def list_answers(session: "Session") -> list[dict[str, Any]]:
    """List the rows for Review: the user's answers, the latest first, and then the disagreements."""
    marking = session.marking
    answers = [
        _list_row(session, key, marking.names(record), marking.status(record), marking.say(record))
        for key, record in reversed(session.answers.items())
    ]
    disputed = [_list_row(session, key, [], DISPUTED, each.describe()) for key, each in session.disagreements.items()]
    return answers + disputed


def _list_row(session: "Session", key: str, names: list[str], status: str, answer: str) -> dict[str, Any]:
    """Return one row of Review. Its text is whole, so that a search misses no word."""
    record = session.record_of(key)
    text = " / ".join(session.file.text_of(record)).strip()
    return {"key": key, "place": name_row(record), "text": text, "names": names, "status": status, "answer": answer}


def _describe_row(session: "Session", key: str) -> dict[str, Any]:
    record = session.record_of(key)
    text = session.file.text_of(record)
    opinions = _list_opinions(session, key)
    # The model has learned the teacher's label for such a row, so its guess would be no second opinion.
    guesses = [] if opinions else session.guesses.get(key, [])
    return {
        "key": key,
        "place": name_row(record),
        "fields": list(zip(session.file.fields, text, strict=True)),
        "words": words(text[0]) if session.kind.has_spans else [],
        "marks": session.marks_of(key),
        "has_draft": key in session.desk.drafts,
        "saved": session.marking.say(record) if key in session.answers else None,
        "is_older": key in session.older_checks,
        "refusal": session.why_too_long(record),
        "guess": [guess for guess in guesses if guess[LABEL] in session.classes.names],
        "opinions": opinions,
    }


def _list_opinions(session: "Session", key: str) -> list[dict[str, Any]]:
    """Return the teacher's answer and the model's, if the row is shown because they differ."""
    disagreement = session.disagreements.get(key)
    if disagreement is None or not session.is_under_review(key):
        return []
    return [
        {"who": f"Teacher {disagreement.teacher}", "names": disagreement.teacher_labels},
        {"who": "Model", "names": disagreement.model_labels},
    ]


def _has_topics(session: "Session") -> bool:
    if session.file.draws or session.kind.has_spans:
        return False
    return any(key not in session.answers for key in session.file.rows)


def _describe_topics(session: "Session") -> list[dict[str, Any]] | None:
    """Return each topic that has not been named, with its most typical rows that have no answer.

    The result is None until the topics are found.
    """
    if session.topics is None:
        return None
    cards = []
    for number, topic in enumerate(session.topics):
        keys = list(islice((key for key in topic.keys if key not in session.answers), TYPICAL_TEXTS))
        if keys and number not in session.desk.named_topics:
            rows = [
                {
                    "key": key,
                    "text": " / ".join(session.file.rows[key].text),
                    "is_ticked": key not in session.desk.unticked,
                }
                for key in keys
            ]
            cards.append({"number": number, "words": topic.words, "share": topic.share, "rows": rows})
    return cards
