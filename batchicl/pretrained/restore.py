"""Fitting a task with as much of a save as still holds: its features, its choices and its calibration."""

from dataclasses import replace

from batchicl.aggregators.base import Aggregator
from batchicl.aggregators.choice import resolve
from batchicl.lm_predictor import LMPredictor, fit_predictor
from batchicl.lm_setup import choose_engine
from batchicl.pretrained.load import has_saved_models, load_state
from batchicl.saved.folder import SavedFolder
from batchicl.task.task import Task
from batchicl.wrappers.engine import Engine


def fit_from_save(
    engine: Engine, choice: str | Aggregator, task: Task, saved: SavedFolder, has_saved_aggregator: bool
) -> LMPredictor:
    """Fit a task, which may be the saved one, an edited version of it, or another one altogether."""
    saved_task = saved.task
    assert saved_task is not None
    aggregator = resolve(choice, task.kind, task.extras)
    chosen_engine = choose_engine(engine, aggregator, task)
    is_same_model = has_saved_aggregator and has_saved_models(saved, chosen_engine)
    is_same_question = task.is_like(saved_task)

    # Of what the unlabelled texts showed, only the class shares mean the same with other models or prompts.
    summary = task.unlabelled_summary
    if summary and not (is_same_model and is_same_question):
        task = task.with_domain(replace(summary, arrays={"log_prior": summary.arrays["log_prior"]}))

    # The saved features are of use only if some of the saved examples are still there.
    saved_texts = set(saved_task.texts)
    shares_examples = task is saved_task or not saved_texts.isdisjoint(task.texts)
    features = load_state(saved, chosen_engine) if shares_examples else None
    predictor = fit_predictor(engine, aggregator, task, features, accepted=saved_texts)

    # On other hardware, rounding could tip a choice such as the layer, so the saved choices are binding.
    choices = saved.config.aggregator.choices if saved.config.aggregator else {}
    if choices and is_same_model and shares_examples and predictor.choices != choices:
        predictor = predictor.refit(task, aggregator.with_options(**choices))

    # The calibration rows hold for the same question. Their threshold holds only if nothing at all has changed.
    if not (saved.calibration() and is_same_question):
        return predictor
    is_unchanged = is_same_model and task.identity() == saved_task.identity()
    return predictor.with_calibration(saved.calibration(predictor.identity() if is_unchanged else None))
