"""The test of a teacher on a person's examples, whose result sets how much the teacher's labels count."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.stats import beta

from batchicl.app.teaching.briefing import Answer
from batchicl.task.task import Task

# The test takes this share of the budget, within these bounds on its rows. They are rough choices, not tuned.
BUDGET_SHARE = 0.1
MIN_TEST_ROWS = 8
MAX_TEST_ROWS = 40
# A teacher's *skill* is how far its accuracy lies from chance towards 1. With less than this, it is of no use.
USEFUL_SKILL = 0.4
# A teacher is left out unless it has that skill with at least this probability.
PASS_PROBABILITY = 0.5
# A teacher's labels count in full from this skill on. Below it, their weight falls with the square of the skill.
FULL_SKILL = 0.75


@dataclass(frozen=True)
class Examination:
    """An examination holds how often a teacher gave the person's own label for examples that it had not seen."""

    rows: int
    answered: int
    """The teacher answered for this many rows. A row with no answer can never become a wrong label."""
    right: float
    """This many of its answers were right. With several labels, an answer is right by the share of its F1."""
    chance: float
    """Guessing would be right for this share of the rows."""

    @classmethod
    def of(cls, task: Task, examples: Sequence[int], answers: Sequence[Answer]) -> "Examination":
        """Mark a teacher's answers for these examples."""
        pairs = zip(examples, answers, strict=True)
        marked = [(task.members[example], answer) for example, answer in pairs if answer is not None]
        right = sum(_overlap(truth, answer) for truth, answer in marked)
        # A guess is an answer that takes no notice of its text, such as the teacher's answer for any other row.
        guesses = [_overlap(truth, answer) for truth, _ in marked for _, answer in marked]
        chance = sum(guesses) / len(guesses) if guesses else 0.0
        if task.kind.single_label:
            chance = max(chance, 1 / len(task.classes))
        return cls(len(examples), len(marked), right, chance)

    @property
    def skill(self) -> float:
        """The skill is 0 for a teacher at chance, and 1 for one that is always right."""
        accuracy = (self.right + 0.5) / (self.answered + 1)  # the mean under Jeffreys' prior
        return max(accuracy - self.chance, 0) / max(1 - self.chance, 1e-9)

    @property
    def is_failed(self) -> bool:
        """This is true if the teacher's labels would likely do more harm than good."""
        if not self.rows:
            return False
        useful_accuracy = self.chance + USEFUL_SKILL * (1 - self.chance)
        posterior = beta(self.right + 0.5, self.answered - self.right + 0.5)
        return not self.answered or bool(posterior.sf(useful_accuracy) < PASS_PROBABILITY)

    @property
    def weight(self) -> float:
        """Each of the teacher's labels counts as this much of a person's, before the reader weighs them one by one."""
        return round(min(self.skill / FULL_SKILL, 1.0) ** 2, 2) if self.rows else 1.0

    def describe(self, teacher: str) -> str:
        """Return a sentence or two on the result, and on what follows from it."""
        if not self.rows:
            return f"The teacher {teacher!r} was not tested, since that takes examples of your own and a larger budget."
        if not self.answered:
            return f"The teacher {teacher!r} gave no answer for any of {self.rows} of your examples, so it is left out."
        result = f"The teacher {teacher!r} gave your label for {self.right:.3g} of {self.answered} examples"
        if self.answered < self.rows:
            result += f", and no answer for {self.rows - self.answered} more"
        if self.is_failed:
            return f"{result}. Guessing gives {self.chance * self.answered:.2g}, so its labels are left out."
        if self.weight < 1:
            return f"{result}, so its labels get a weight of {self.weight:g}."
        return f"{result}."


def choose_test_examples(task: Task, budget: int) -> list[int]:
    """Choose the person's examples on which to test a teacher, from each class in turn."""
    origins = task.origins
    own = [at for at in task.content_order() if not origins[at].is_taught]
    distinct = list({task.texts[at]: at for at in own}.values())
    seen: Counter[tuple[int, ...]] = Counter()
    turn_of = {}
    for example in distinct:
        turn_of[example] = seen[task.members[example]]
        seen[task.members[example]] += 1
    count = min(max(round(BUDGET_SHARE * budget), MIN_TEST_ROWS), MAX_TEST_ROWS, budget // 2)
    return sorted(distinct, key=turn_of.__getitem__)[:count]


def _overlap(truth: Sequence[int], answer: Sequence[int]) -> float:
    """Return the F1 of one answer. With one label a text, that is 1 if the answer is right and otherwise 0."""
    if not truth and not answer:
        return 1.0
    return 2 * len(set(truth) & set(answer)) / (len(truth) + len(answer))
