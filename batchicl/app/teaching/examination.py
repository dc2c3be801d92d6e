"""The test of a teacher, whose result says whether its labels are used, and how much they count.

The teacher first labels some of a person's examples. Eight of those cannot tell a good teacher from a lucky one, and
labels given at random cost a good model some 20 points. So if the examples leave doubt, the teacher is also checked on
rows that the model is sure of, by Wald's sequential probability ratio test. A teacher that guesses fails those checks
whatever the model is like. A good one mostly passes them, at the latest when the model has learned from it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from scipy.stats import beta

from batchicl.app.teaching.briefing import Answer
from batchicl.task.task import Task
from batchicl.utils.turns import take_turns

# The test takes this share of the budget, within these bounds on its rows. They are rough choices, not tuned.
BUDGET_SHARE = 0.1
MIN_TEST_ROWS = 8
MAX_TEST_ROWS = 40
# A teacher's mistakes fall mostly on the second likeliest class. So however many classes there are, one that is right
# half of the time teaches no more than a coin. Its *skill* is how far its accuracy lies from there towards 1.
USELESS_ACCURACY = 0.5
# On tuning tasks of two classes, a teacher with this skill did no harm.
HARMLESS_SKILL = 0.3
# A teacher is left out at once if it has that skill with less than this probability.
LEAST_HOPE = 0.2
# The odds are those of a teacher with this skill against one with none.
GOOD_SKILL = 0.7
# From these odds on, a teacher needs no more checks. One with no skill ever reaches them with a chance under 1 in 50.
PROVEN_ODDS = 50
# On a hard task, even the model's surest answers are often wrong, so that a good teacher fails the checks. A task is
# taken to be so hard with this chance, which keeps checks from overruling a clear result on the person's examples.
HARD_TASK_CHANCE = 1 / 3
# Once the checks by themselves give odds under this, they are given up.
HOPELESS_ODDS = 1 / 200
# If the checks are given up or the budget ends, the teacher's labels are kept from these odds on.
KEPT_ODDS = 10
# A teacher's labels count in full from this skill on. Below it their weight falls with the square of the skill, down
# to the least weight. Both are rough choices: on tuning tasks, half the weight moved the accuracy by under a point.
FULL_SKILL = 0.75
LEAST_WEIGHT = 0.25


@dataclass(frozen=True)
class Examination:
    """An examination holds how often a teacher was right on a person's examples, and on any further checks.

    With several labels for a text, an answer is right by the share of its F1.
    """

    rows: int
    answered: int
    """The teacher answered for this many of the rows. A row with no answer can never become a wrong label."""
    right: float
    useless: float = USELESS_ACCURACY
    """A teacher with no skill would be right for this share of the rows."""
    checks: int = 0
    """The teacher answered for this many rows that the model was sure of."""
    agreed: float = 0.0
    """It gave the model's answer for this many of those."""

    @classmethod
    def of(cls, task: Task, examples: Sequence[int], answers: Sequence[Answer]) -> "Examination":
        """Mark a teacher's answers for these examples."""
        pairs = zip(examples, answers, strict=True)
        marked = [(task.members[example], answer) for example, answer in pairs if answer is not None]
        right = sum(_overlap(truth, answer) for truth, answer in marked)
        # Where most examples have the same labels, a guess can do better than a coin. Such a guess is an answer that
        # takes no notice of its text, like the teacher's answer for any other row.
        guesses = [_overlap(truth, answer) for truth, _ in marked for _, answer in marked]
        by_guessing = sum(guesses) / (len(guesses) + 1)
        return cls(len(examples), len(marked), right, max(by_guessing, USELESS_ACCURACY))

    def with_checks(self, expected: Sequence[Sequence[int]], answers: Sequence[Answer]) -> "Examination":
        """Return the examination with the teacher's answers for some rows that the model was sure of."""
        pairs = zip(expected, answers, strict=True)
        marks = [_overlap(own, answer) for own, answer in pairs if answer is not None]
        return replace(self, checks=self.checks + len(marks), agreed=self.agreed + sum(marks))

    @property
    def odds(self) -> float:
        """The odds are the likelihood ratio of a good teacher against one with no skill, from all of the evidence."""
        of_checks = HARD_TASK_CHANCE + (1 - HARD_TASK_CHANCE) * self._likelihood_ratio(self.agreed, self.checks)
        return self._likelihood_ratio(self.right, self.answered) * of_checks

    @property
    def is_proven(self) -> bool:
        """This is true if the teacher needs no more checks."""
        return self.odds >= (KEPT_ODDS if self._have_checks_failed else PROVEN_ODDS)

    @property
    def is_hopeless(self) -> bool:
        """This is true if no more calls should be spent on the teacher."""
        if self.rows and not self.answered:
            return True
        hope = beta(self.right + 0.5, self.answered - self.right + 0.5).sf(self._accuracy_at(HARMLESS_SKILL))
        return bool(hope < LEAST_HOPE) or (self._have_checks_failed and self.odds < KEPT_ODDS)

    @property
    def is_passed(self) -> bool:
        """This is true if the teacher's labels are to be kept."""
        return self.odds >= KEPT_ODDS and not self.is_hopeless

    @property
    def weight(self) -> float:
        """Each of the teacher's labels counts as this much of a person's, before the reader weighs them one by one."""
        if not self.answered:
            return 1.0
        accuracy = (self.right + 0.5) / (self.answered + 1)  # the mean under Jeffreys' prior
        skill = max(accuracy - self.useless, 0) / (1 - self.useless)
        return round(min(max((skill / FULL_SKILL) ** 2, LEAST_WEIGHT), 1.0), 2)

    def describe(self, teacher: str) -> str:
        """Return a sentence or two on the result, and on what follows from it."""
        if self.rows and not self.answered:
            return f"The teacher {teacher!r} gave no answer for any of {self.rows} of your examples, so it is left out."
        result = f"The teacher {teacher!r} was tested on none of your examples"
        if self.rows:
            result = f"The teacher {teacher!r} gave your label for {self.right:.3g} of {self.answered} examples"
        if self.answered < self.rows:
            result += f", and no answer for {self.rows - self.answered} more"
        if self.checks:
            result += (
                f". It gave the model's answer for {self.agreed:.3g} of {self.checks} rows that the model was sure of"
            )
        if not self.is_passed:
            return f"{result}. That does not show that it would help, so its labels are left out."
        if self.weight < 1:
            return f"{result}. Its labels get a weight of {self.weight:g}."
        return f"{result}."

    @property
    def _have_checks_failed(self) -> bool:
        return self._likelihood_ratio(self.agreed, self.checks) < HOPELESS_ODDS

    def _likelihood_ratio(self, hits: float, rows: int) -> float:
        good = self._accuracy_at(GOOD_SKILL)
        return (good / self.useless) ** hits * ((1 - good) / (1 - self.useless)) ** (rows - hits)

    def _accuracy_at(self, skill: float) -> float:
        return self.useless + skill * (1 - self.useless)


def choose_test_examples(task: Task, budget: int) -> list[int]:
    """Choose the person's examples on which to test a teacher, from each class in turn."""
    origins = task.origins
    own = [at for at in task.content_order() if not origins[at].is_taught]
    distinct = list({task.texts[at]: at for at in own}.values())
    count = min(max(round(BUDGET_SHARE * budget), MIN_TEST_ROWS), MAX_TEST_ROWS, budget // 2)
    return list(take_turns(distinct, (task.members[example] for example in distinct)))[:count]


def _overlap(truth: Sequence[int], answer: Sequence[int]) -> float:
    """Return the F1 of one answer. With one label a text, that is 1 if the answer is right and otherwise 0."""
    if not truth and not answer:
        return 1.0
    return 2 * len(set(truth) & set(answer)) / (len(truth) + len(answer))
