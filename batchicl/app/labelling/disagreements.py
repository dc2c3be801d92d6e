"""The search for a teacher's labels that the model contradicts, which are the ones most worth a person's review."""

from typing import Any, NamedTuple

from batchicl.prediction.cross_validation import CrossValidation, HeldOut
from batchicl.prediction.predictor import Predictor
from batchicl.task.template import Fields


class Disagreement(NamedTuple):
    """A disagreement is an example that a teacher labelled, and that the model answers otherwise without it."""

    example: int
    """The example's index."""
    text: Fields
    teacher: str
    """The teacher's name."""
    teacher_labels: list[Any]
    model_labels: list[Any]
    """The model's cross-validated answer. It is a list, as the teacher's is, even if a text has only one label."""
    strength: float
    """How much likelier the model finds its own answer than the teacher's, from 0 to 1. With several labels, it is the
    model's probability that the teacher is wrong about one of them."""

    def describe(self) -> str:
        """Put both answers into words, each with who gave it."""
        teacher_said = ", ".join(map(str, self.teacher_labels)) or "none"
        model_said = ", ".join(map(str, self.model_labels)) or "none"
        return f"teacher {self.teacher}: {teacher_said}; model: {model_said}"


def find_disagreements(predictor: Predictor) -> list[Disagreement]:
    """List the teacher's examples whose cross-validated answer is not their label, the strongest disagreement first."""
    task = predictor.task
    if not task.has_taught_examples:
        return []
    names = task.class_array().tolist()
    origins = task.origins
    # The only example of a class has no scores, since it cannot be held out.
    held = [answer for answer in CrossValidation(predictor, of_taught=True).run() if answer.scores]
    found = [
        Disagreement(
            example=answer.example,
            text=task.texts[answer.example],
            teacher=origins[answer.example].source,
            teacher_labels=[names[at] for (at,) in sorted(answer.wanted)],
            model_labels=[names[at] for (at,) in sorted(answer.given)],
            strength=_measure_strength(answer, task.kind.multilabel),
        )
        for answer in held
        if answer.given != answer.wanted
    ]
    return sorted(found, key=lambda each: (-each.strength, each.text))


def _measure_strength(answer: HeldOut, multilabel: bool) -> float:
    added = [answer.scores[item] for item in answer.given - answer.wanted]
    dropped = [answer.scores[item] for item in answer.wanted - answer.given]
    if multilabel:
        return max([*added, *(1 - probability for probability in dropped)])
    return sum(added) - sum(dropped)
