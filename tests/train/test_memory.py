"""A step of `lora` is split to fit the memory, and its result stays that of the unsplit step."""

import runpy
import subprocess
import sys
import weakref
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from tiny import coded, tiny_model, tiny_tokenizer, words
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from batchicl.train.through_lm.adapter import AdapterData, AdapterModule
from batchicl.train.through_lm.data import TextEpisodes
from batchicl.wrappers.model import activations
from batchicl.wrappers.model.activations import ActivationCount

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|in eval mode|treespec|transfer_batch_to_device)")
ROWS = [*range(11), 3]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """This has two tiny LMs, and files for three kinds of task, whose texts and answers differ in length."""
    folder = tmp_path_factory.mktemp("memory")
    for name in ("llama", "bloom"):
        tiny_model(name, num_hidden_layers=2).save_pretrained(folder / name)
        tiny_tokenizer().save_pretrained(folder / name)
    texts, labels = coded(24)
    texts = [f"{words(row, row % 4)} {text}" for row, text in enumerate(texts)]
    answers = [words(row, 1 + row % 3) for row in range(24)]
    sets = [labels[row : row + 1 + row % 2] for row in range(24)]
    for kind, column in (("classification", labels), ("generation", answers), ("multilabel", sets)):
        pd.DataFrame({"text": texts, "label": column}).to_json(folder / f"{kind}.jsonl", orient="records", lines=True)
    return folder


class UnsplitModule(AdapterModule):
    """The slow twin gives Lightning the loss of the whole step."""

    def loss_of_rows(self, rows, scale=None):
        return self.objective.summed_loss(rows) / self.objective.count_terms(rows)


def build(folder, lm="llama", cls=AdapterModule, **settings):
    torch.manual_seed(0)
    stock = {"start_from": "shipped", "dtype": "float32", "default_encoder": False}
    return cls(base_model=str(folder / lm), lora={"r": 2, "init_lora_weights": False}, **stock, **settings)


def with_task(folder, kind="classification", **settings):
    module = build(folder, **settings)
    stated = kind if kind == "generation" else None
    module.take_task(TextEpisodes(file=str(folder / f"{kind}.jsonl"), kind=stated).train_tasks[0])
    return module


def trained_weights(module):
    return [weight for weight in module.lm.parameters() if weight.requires_grad]


def assert_equals_unsplit(module):
    """Check a step's loss and gradients, and return the passes that it started."""
    passes, summed_loss = [], module.objective.summed_loss
    module.objective.summed_loss = lambda rows: passes.append(rows) or summed_loss(rows)
    loss = module.loss_of_rows(ROWS)
    module.objective.summed_loss = summed_loss
    assert all(weight.grad is None for weight in trained_weights(module))
    expected = UnsplitModule.loss_of_rows(module, ROWS)
    torch.testing.assert_close(loss, expected)
    found, wanted = (torch.autograd.grad(3 * value, trained_weights(module)) for value in (loss, expected))
    assert all(gradient.any() for gradient in wanted)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-3)
    return passes


def saved_bytes(module, rows):
    count = ActivationCount(module.lm)
    with count:
        module.objective.summed_loss(rows)
    return count.bytes


@pytest.mark.parametrize(
    ("lm", "kind"),
    [("llama", "classification"), ("llama", "multilabel"), ("llama", "generation"), ("bloom", "classification")],
)
def test_a_split_or_checkpointed_step_has_the_gradients_of_the_whole(folder, monkeypatch, lm, kind):
    module = with_task(folder, kind, lm=lm)
    module.splitter.max_tokens = budget = 3 * max(module.objective.pass_tokens)
    passes = assert_equals_unsplit(module)
    assert 1 < len(passes) < len(ROWS)
    assert all(sum(module.objective.pass_tokens[row] for row in rows) <= budget for rows in passes)
    assert module.splitter.checkpointed_from > budget

    monkeypatch.setattr(activations, "USUAL_LIMIT", 1)
    assert_equals_unsplit(module)
    assert module.splitter.checkpointed_from == min(module.objective.pass_tokens[row] for row in ROWS)
    assert not any("forward" in vars(block) for block in module.engine.backbone.blocks)


def test_the_loss_of_generation_is_the_mean_over_the_answers_tokens(folder):
    objective = with_task(folder, "generation").objective
    assert objective.count_terms(ROWS) == sum(len(objective.answers[row]) for row in ROWS)


@torch.no_grad()
def test_logits_are_in_the_order_of_their_rows(folder):
    objective = with_task(folder, lm="bloom").objective
    assert objective.passes(ROWS)[0] != ROWS[: len(objective.passes(ROWS)[0])]
    one_by_one = torch.cat([objective.logits([row]) for row in ROWS])
    torch.testing.assert_close(objective.logits(ROWS), one_by_one, atol=1e-4, rtol=0)


def test_the_free_memory_bounds_each_pass_and_the_smaller_size_is_kept(folder, monkeypatch):
    module = with_task(folder)
    limit = saved_bytes(module, ROWS) / 2.5
    monkeypatch.setattr(activations, "free_bytes", lambda device: limit / activations.FREE_SHARE)
    assert sum(map(len, assert_equals_unsplit(module))) > len(ROWS)
    passes = assert_equals_unsplit(module)
    assert sum(map(len, passes)) == len(ROWS)
    assert limit / 3 < max(saved_bytes(module, rows) for rows in passes) <= limit


def test_running_out_in_a_later_backward_pass_counts_no_gradient_twice(folder):
    module = with_task(folder, pass_tokens=150)
    calls = []

    def fail_the_second_time(gradient):
        calls.append(gradient)
        if len(calls) == 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    trained_weights(module)[0].register_hook(fail_the_second_time)  # The backward pass reaches this weight late.
    passes = assert_equals_unsplit(module)
    assert sorted(row for rows in [passes[0], *passes[2:]] for row in rows) == sorted(ROWS)
    assert module.splitter.max_tokens <= 75


def test_no_pass_holds_the_activations_of_an_earlier_one(folder, monkeypatch):
    module = with_task(folder)
    monkeypatch.setattr(activations, "USUAL_LIMIT", saved_bytes(module, ROWS) * 0.8)
    inputs, alive = [], []

    def look(block, arguments):
        alive.append(sum(reference() is not None for reference in inputs))
        inputs.append(weakref.ref(arguments[0].untyped_storage()))

    module.engine.backbone.blocks[1].register_forward_pre_hook(look)
    module.loss_of_rows(ROWS)
    assert len(alive) > 2 and not any(alive)


def test_a_row_that_never_fits_gets_a_clear_error_and_other_errors_pass(folder):
    module = with_task(folder)
    errors = [RuntimeError("MPS backend out of memory")]

    def fail(*arguments):
        raise errors[-1]

    _ = module.objective
    module.engine.backbone.blocks[1].register_forward_pre_hook(fail)
    with pytest.raises(MemoryError, match=r"One row of \d+ tokens does not fit.*even with gradient checkpointing"):
        module.loss_of_rows(ROWS)
    errors.append(RuntimeError("another fault"))
    with pytest.raises(RuntimeError, match="another fault"):
        module.loss_of_rows(ROWS)


class Steps(Callback):
    """This records the rows of each batch, and the gradient that the optimiser gets, before clipping."""

    def __init__(self):
        self.rows, self.gradients = [], []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.rows.append(batch.rows)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.gradients.append(torch.cat([weight.grad.flatten() for weight in trained_weights(module)]))


def fit(folder, module, **options):
    steps = Steps()
    trainer = Trainer(accelerator="cpu", max_epochs=1, num_sanity_val_steps=0, callbacks=[steps], **QUIET, **options)
    trainer.fit(module, AdapterData(file=str(folder / "classification.jsonl"), episodes=4))
    return steps


def test_a_plain_trainer_that_accumulates_and_clips_trains_the_same_weights(folder):
    modules = [build(folder, cls=cls, lora_learning_rate=1e-2) for cls in (AdapterModule, UnsplitModule)]
    modules[0].engine.backbone.token_ceiling = 60  # as after running out of memory
    start = modules[0].trained_state()
    split, whole = (fit(folder, module, accumulate_grad_batches=2, gradient_clip_val=0.1) for module in modules)
    assert split.rows == whole.rows and len(whole.gradients) == 2 and whole.gradients[0].norm() > 0.1
    torch.testing.assert_close(split.gradients, whole.gradients, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(*(module.trained_state() for module in modules), atol=1e-4, rtol=0)
    assert max((weight - start[name]).abs().max() for name, weight in modules[0].trained_state().items()) > 1e-3
    torch.testing.assert_close(*(module.trainer.callback_metrics for module in modules), atol=1e-4, rtol=0)


@pytest.mark.parametrize("scale", [2.0**8, 2.0**40])
def test_float16_scales_each_pass_and_skips_a_step_that_overflows(folder, scale):
    def run(module):
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        return fit(folder, module, plugins=[MixedPrecision("16-mixed", "cpu", scaler)], max_steps=1), scaler

    module = build(folder, pass_tokens=60)
    start = module.trained_state()
    (split, scaler), (whole, whole_scaler) = run(module), run(build(folder, cls=UnsplitModule))
    assert scaler.get_scale() == whole_scaler.get_scale()
    if scaler.get_scale() == scale:
        assert (split.gradients[0] - whole.gradients[0]).norm() < 0.02 * whole.gradients[0].norm()
    else:
        torch.testing.assert_close(module.trained_state(), start, atol=0, rtol=0)
    assert (scaler.get_scale() == scale) == (scale == 2.0**8)


def train_on_two_ranks(folder):
    """Train twice under DDP, once with ranks that split differently, and compare. Each rank runs this."""

    class Uneven(AdapterModule):
        def on_train_start(self):
            self.splitter.max_tokens = 40 if self.global_rank else None
            self.trainer.strategy.model.register_comm_hook(None, counted)

    def counted(state, bucket):
        exchanges.append(bucket.index())
        return allreduce_hook(state, bucket)

    exchanges = []
    split, whole = (
        fit(folder, build(folder, cls=cls), devices=2, strategy=DDPStrategy(), accumulate_grad_batches=2)
        for cls in (Uneven, UnsplitModule)
    )
    torch.testing.assert_close(split.gradients, whole.gradients, atol=1e-4, rtol=1e-3)
    assert exchanges == [0] and len(split.rows) == 2
    torch.save(split.gradients, folder / f"rank{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()


@pytest.mark.slow
def test_ranks_that_split_differently_synchronise_once_a_step(folder):
    (folder / "ranks.py").write_text(
        f"import sys, pathlib\nsys.path[:0] = {[str(parent) for parent in Path(__file__).parents[:3]]}\n"
        f"import test_memory\ntest_memory.train_on_two_ranks(pathlib.Path({str(folder)!r}))"
    )
    result = subprocess.run([sys.executable, folder / "ranks.py"], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]
    torch.testing.assert_close(*(torch.load(folder / f"rank{rank}.pt") for rank in (0, 1)), atol=0, rtol=0)


@pytest.mark.slow
def test_the_stock_step_on_the_default_lm_stays_under_8_gb(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/activations.py"))["main"](
        ["labels, 100 tokens"], ["float32"]
    )
    unsplit, split = map(float, capsys.readouterr().out.splitlines()[-1].split("|")[-3:-1])
    assert split < 8 < unsplit


def test_a_wrong_cap_is_refused(folder):
    with pytest.raises(ValueError, match="pass_tokens must be at least 1"):
        AdapterModule(base_model="never loaded", pass_tokens=0)
    episodes = AdapterData(file=str(folder / "classification.jsonl"), shots=(1, 1))
    with pytest.raises(ValueError, match="episodes, which pass_tokens cannot split"):
        Trainer(accelerator="cpu", max_epochs=1, **QUIET).fit(build(folder, pass_tokens=50), episodes)
