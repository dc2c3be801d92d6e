"""`AutoBatchICL`, the entry point. It is the library's model with the application's methods, so it lies above both."""

import operator
from typing import Any, Self

from batchicl.app.labelling.row_chooser import RowChooser
from batchicl.app.teaching import distillation, from_labels, lessons
from batchicl.app.teaching.briefing import BriefedTeacher, TeacherFunction
from batchicl.app.teaching.labelled_texts import LabelledTexts
from batchicl.app.teaching.student import Student
from batchicl.lm_model import LMModel
from batchicl.prediction.model import Model, Texts
from batchicl.task.inputs import WrongTypeError, as_list, field_names, read_texts
from batchicl.task.kinds import LABELLING
from batchicl.utils.hashing import row_digest


class AutoBatchICL(LMModel):
    """A causal language model that learns a task from labelled examples, whatever their order.

    Args:
        lm: A Hugging Face causal LM, with or without a PEFT adapter. The model never changes it.
        tokenizer: The LM's tokenizer.
        aggregator: An `Aggregator`, a registered name, or "auto".
        **keywords: The options of the same names in `from_pretrained`.

    Example:
        >>> model = AutoBatchICL(lm, tokenizer)
    """

    def suggest(self, texts: Texts, count: int = 16, *, like: Any = None) -> list[int]:
        """Choose the next texts to label: texts that cover the rest, and after a fit, texts that are in doubt.

        A quarter of the suggestions are drawn at random. The model remembers which, so that `analysis.quality` judges
        it on those alone. The first call reads a sample of 600 texts, and keeps their features in the disk cache. If
        the examples are from another file, the rows of any topic that no class fits come first.

        Args:
            texts: The texts to choose from. Pass the same texts each time. Examples and their near copies are skipped,
                but a teacher's examples may still be drawn at random.
            count: How many texts to choose.
            like: A class to search for. All the texts are then ranked by how likely they are to have that class, and
                none is drawn at random.

        Returns:
            The chosen texts' indices in `texts`.

        Example:
            >>> model.suggest(texts, 4)
        """
        task = self.predictor_.task if self.is_fitted else None
        texts = as_list(texts, "texts")
        read = task.read_texts(texts) if task else read_texts(texts, tuple(field_names(texts)))
        chooser = RowChooser(self)
        if like is None:
            topics = chooser.find_new_topics(read, task)
            suggestions = chooser.choose_rows(read, operator.index(count), task, topics=topics)
        else:
            suggestions = chooser.search_rows(read, like, operator.index(count))
        self._picked |= {row_digest(read[row]) for row, is_random in suggestions if not is_random}
        return [row for row, _ in suggestions]

    def learn_from(self, teacher: BriefedTeacher | TeacherFunction, texts: Texts, budget: int = lessons.BUDGET) -> Self:
        """Have a stronger but slower teacher label the texts that teach this model most, and learn from those labels.

        The teacher is first tested on some of your examples. A poor teacher is weighed down or left out, with a line
        that says so. It is then asked in rounds about the texts that the model is least sure of, until the budget is
        spent or more calls would add little. If the teacher raises an error, the model keeps the finished rounds.

        Args:
            teacher: A `ChatTeacher`, or any function that takes a list of texts and returns a list with a label for
                each. None in that list means that the text gets no label.
            texts: Unlabelled texts like those to be classified. The LM reads up to four for each call of the budget.
            budget: The most texts that the teacher is asked about, including those of its test.

        Returns:
            This model. The teacher's labels follow yours in `examples_`, each with the teacher's name as its `source`.

        Example:
            >>> model.learn_from(lambda asked: [dict(zip(texts, labels)).get(text) for text in asked], texts, budget=30)
        """
        if isinstance(teacher, Model):  # a model can be called, but it then gives dicts and not labels
            raise WrongTypeError("A teacher returns labels. For a model that you have fitted, pass its predict.")
        lessons.learn_from(self, teacher, texts, operator.index(budget))
        return self

    def distill(
        self, texts: Texts, labels: Any = None, *, answers: int = distillation.ANSWERS, fine_tune: bool = True
    ) -> Student:
        """Teach a student that is fifty to thousands of times as fast, and needs no LM.

        The LM's answers are kept in the disk cache, so the same call resumes after an interruption.

        Args:
            texts: Texts like those to be classified; thousands, if you have them.
            labels: Any labels that you have for them, and None for each text that the LM may be asked about.
            answers: The most texts that the LM is asked about. Teaching stops earlier if the agreement levels off.
            fine_tune: Whether to fine-tune the default encoder, which is slower, where a linear model is far behind.

        Returns:
            A `Student`. Its `agreement_` is the share of held-out texts for which it gives this model's answer. With
            400 labels or more, or with no texts to ask about, it is the share for which it gives their label.

        Example:
            >>> model.distill(texts).predict(["My card was declined."])
        """
        if labels is None:
            return distillation.teach_student(self, texts, operator.index(answers), fine_tune)
        labelled, unlabelled = LabelledTexts.for_task(self.require(*LABELLING).predictor_.task, texts, labels)
        return from_labels.teach_with_labels(self, labelled, unlabelled, operator.index(answers), fine_tune)
