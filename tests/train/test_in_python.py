"""Training from Python: a live model and data in memory, under the user's own trainer."""

import json
import warnings

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from numpy.testing import assert_allclose
from tiny import CODES, MIXED, coded, tagged, tiny_config, tiny_model, tiny_tokenizer, with_lora, wrap
from torch.nn.functional import cross_entropy
from training import train as command
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Gemma3Config

from batchicl import AutoBatchICL, analysis
from batchicl.aggregators import Aggregator, ReaderAggregator, registry
from batchicl.train import (
    FineTuningData,
    FineTuningModule,
    LMModule,
    SpanEpisodes,
    TaggerModule,
    TextEpisodes,
    train,
)
from batchicl.wrappers.model import loading

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(treespec|number of training batches|exists and is not empty|monitored key)"
)
TEXTS, LABELS = coded(36)
QUERIES, _ = coded(4, start=100)
FRAME = pd.DataFrame({"text": TEXTS, "label": LABELS})
LORA = {"r": 2, "target_modules": "all-linear"}


class Scaled(Aggregator):
    """This unregistered aggregator learns a scale for the LM's zero-shot scores."""

    kinds = ("classification",)
    contexts = ("zero_shot",)

    def __init__(self, scale=1.0):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(scale))

    def fit(self, lm, examples):
        return None

    def forward(self, lm, state, queries):
        return self.scale * lm.run(queries, context="zero_shot", score=True).scores


def episodes(dataset=FRAME, **more):
    return TextEpisodes(dataset, **{"episodes": 2, "validation_episodes": 1, "shots": (2, 2), "queries": 3} | more)


def trainer(**more):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(**{"accelerator": "cpu", "max_steps": 2, "enable_checkpointing": False} | quiet | more)


def answers(model):
    return model.fit(TEXTS[:6], LABELS[:6]).predict_proba(QUERIES)


def everything_about(module):
    tensors = [*module.named_parameters(), *module.named_buffers()]
    weights = [(name, each.tolist(), each.dtype, each.requires_grad, each.grad is None) for name, each in tensors]
    return weights, [(name, type(part), part.training) for name, part in module.named_modules()]


def test_the_default_reader_trains_quietly_and_the_result_is_a_whole_model(model_folder, tmp_path):
    model = AutoBatchICL.from_pretrained(model_folder, dtype="float32", progress=False)
    module = LMModule(model, learning_rate=0.1)
    data = episodes(datasets.Dataset.from_pandas(FRAME), instruction="Sort it.")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer().validate(module, data, verbose=False)  # What inference mode leaves behind must not stop a fit.
        trainer().fit(module, data)
    assert [str(each.message) for each in caught if "treespec" not in str(each.message)] == []

    result = module.to_model()
    assert type(result) is AutoBatchICL and not result.is_fitted and not result.aggregator.training
    assert result.lm.lm_head.weight.data_ptr() == model.lm.lm_head.weight.data_ptr()
    shipped = ReaderAggregator.from_pretrained().state_dict()
    assert any(not torch.equal(weight, shipped[name]) for name, weight in result.aggregator.state_dict().items())
    result.save_pretrained(tmp_path)
    loaded = AutoBatchICL.from_pretrained(tmp_path)
    assert_allclose(answers(loaded), answers(result), atol=1e-5)
    assert loaded.prompts("Hi")["zero_shot"].startswith("Sort it.")
    assert len(loaded.trained_rows) == len(data.train_tasks[0].train) == 24


@pytest.mark.parametrize("has_adapter", [False, True])
def test_the_callers_objects_stay_as_they_were_even_after_an_error(has_adapter):
    class Failing(Callback):
        def on_train_epoch_end(self, trainer, module):
            raise KeyError("the user's fault")

    lm = tiny_model(attention_bias=True)
    lm = (with_lora(lm) if has_adapter else lm).train()
    aggregator = Scaled(0.5).eval()
    model = wrap(lm, aggregator)
    before = everything_about(lm), everything_about(aggregator)
    start = answers(model)
    module = LMModule(model, lora=LORA | {"bias": "all"}, lora_learning_rate=0.1)
    with pytest.raises(KeyError, match="fault"):
        trainer(callbacks=[Failing()], precision="bf16-true" if has_adapter else None).fit(module, episodes())
    assert (everything_about(lm), everything_about(aggregator)) == before
    assert_allclose(model.predict_proba(QUERIES), start)
    result = module.to_model()
    assert result.aggregator.scale != 0.5
    assert abs(answers(result.with_aggregator(aggregator)) - start).max() > 1e-3


def test_a_result_is_a_snapshot_that_is_bound_to_its_lm_and_can_be_evaluated(tmp_path):
    module = LMModule(wrap(), Scaled(0.1), lora=LORA, lora_learning_rate=0.1)
    trainer().fit(module, episodes())
    result = module.to_model()
    first = answers(result)
    trainer().fit(module, episodes())
    assert_allclose(answers(result), first)
    assert abs(answers(module.to_model()) - first).max() > 1e-3
    with pytest.raises(ValueError, match="another base model"):
        wrap(tiny_model("gpt2"), result.aggregator)
    FRAME.to_csv(tmp_path / "rows.csv", index=False)
    (cell,) = analysis.evaluate(tmp_path / "rows.csv", module.to_model(), ["auto"], shots=2, draws=1).cells
    assert len(cell.predictions) == 12  # These are the rows that training only validated on.


def test_the_users_loss_is_what_is_lowered_and_logged(tmp_path):
    def gradient(**more):
        module = LMModule(wrap(), Scaled(), **more)
        data = episodes()
        module.loss(data.draw(data.train_tasks[0], "", True)).backward()
        return module.aggregator.scale.grad

    torch.testing.assert_close(
        gradient(loss=lambda logits, targets: -3 * cross_entropy(logits, targets)), -3 * gradient()
    )
    logger = CSVLogger(tmp_path)
    trainer(logger=logger).fit(LMModule(wrap(), Scaled(), loss=torch.nn.MultiMarginLoss()), episodes())
    assert {"train/loss", "validation/log_loss"} <= set(pd.read_csv(f"{logger.log_dir}/metrics.csv"))
    with pytest.raises(ValueError, match="one number"):
        gradient(loss=lambda logits, targets: logits)


def test_the_users_checkpoints_are_small_and_resume_and_load(tmp_path):
    def fit(steps, resume=None):
        torch.manual_seed(0)
        module = LMModule(wrap(), Scaled(), lora=LORA)
        saver = ModelCheckpoint(tmp_path / f"{steps} {bool(resume)}", "{step}", "validation/log_loss", save_top_k=-1)
        own = trainer(max_steps=steps, callbacks=[saver], enable_checkpointing=True, accumulate_grad_batches=2)
        own.fit(module, episodes(instruction="Sort it."), ckpt_path=resume, weights_only=True)
        return module

    whole = fit(2)
    first, last = sorted(tmp_path.glob("*/*.ckpt"))
    assert all("lora_" in key or "aggregator" in key for key in torch.load(first, weights_only=True)["state_dict"])
    torch.testing.assert_close(fit(2, first).trained_state(), whole.trained_state(), rtol=0, atol=0)
    loaded = LMModule.load_from_checkpoint(last, base_model=wrap(), aggregator=Scaled(), lora=LORA).to_model()
    assert_allclose(answers(loaded), answers(whole.to_model()))
    assert loaded.saved_spec.instruction == "Sort it." and loaded.trained_rows == whole.to_model().trained_rows
    with pytest.raises(ValueError, match="another aggregator or adapter"):
        LMModule.load_from_checkpoint(last, base_model=wrap(), aggregator=Scaled())


def test_a_finished_run_can_be_made_longer(tmp_path):
    data = episodes(episodes=22, queries=1)
    short, longer = trainer(max_steps=22), trainer(max_steps=25)
    short.fit(LMModule(wrap(), Scaled()), data)
    short.save_checkpoint(tmp_path / "end.ckpt")
    longer.fit(LMModule(wrap(), Scaled()), data, ckpt_path=tmp_path / "end.ckpt")
    assert longer.global_step == 25


def test_every_form_of_a_task_gives_the_same_rows(tmp_path):
    FRAME.to_csv(tmp_path / "rows.csv", index=False)
    numbered = datasets.Dataset.from_pandas(FRAME).class_encode_column("label")
    (expected,) = episodes(None, file=str(tmp_path / "rows.csv")).train_tasks
    blank = pd.DataFrame({"text": ["No label yet."], "label": [np.nan]})
    forms = [
        tmp_path / "rows.csv",
        FRAME[::-1],
        FRAME.astype({"label": "category"}),
        numbered,
        pd.concat([FRAME, blank]),
    ]
    for task in episodes(forms).train_tasks:
        assert (task.train, task.test) == (expected.train, expected.test)

    splits = datasets.DatasetDict(train=numbered.select(range(30)), test=numbered.select(range(30, 36)))
    data = episodes({"a": splits, "b": FRAME}, validation_dataset=FRAME, template="Q: {text}\nA: {label}")
    assert [(task.name, len(task.test)) for task in data.train_tasks] == [("a", 6), ("b", 12)]
    assert [task.template for task in data.validation_tasks] == ["Q: {text}\nA: {label}"]
    odd = pd.DataFrame({"id": range(36), "body": TEXTS, "y": np.arange(36) % 3})
    (task,) = episodes(odd, text_columns="body", label_column="y").train_tasks
    assert task.train.classes() == [0, 1, 2] and task.train.field_values()[0][0] in TEXTS


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TextEpisodes({"text": TEXTS, "label": LABELS}), "pandas.DataFrame"),
        (lambda: TextEpisodes([]), "no tasks"),
        (lambda: LMModule(tiny_model()), r"AutoBatchICL\(lm, tokenizer\)"),
        (lambda: LMModule(wrap()), "no weights to train"),
        (lambda: LMModule(wrap(), "reader", dtype="bfloat16"), "loaded already"),
        (lambda: LMModule(wrap(), "reader", start_from="runs/earlier"), "its own start"),
        (lambda: train("--config lora"), "takes a dict"),
        (lambda: train({"config": "lora", "data.file": FRAME}), "lightning.Trainer"),
        (lambda: train({"config": "lora", "data.flie": "rows.csv"}), "no setting 'flie'"),
        (lambda: train({"config": "lora", "data.queries": "few"}), "data.queries takes a value of the type int"),
        (lambda: train({"config": "lroa"}), "stock configs are"),
    ],
)
def test_a_mistake_gets_a_short_message(call, message, capsys):
    with pytest.raises((ValueError, TypeError), match=message) as caught:
        call()
    assert len(str(caught.value)) < 500 and "usage" not in capsys.readouterr().err


def test_modules_on_latents_take_a_live_model_and_load_no_lm(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "load", lambda *_: pytest.fail("an LM was loaded"))
    model = wrap(aggregator="auto")
    module = FineTuningModule(model)
    trainer().fit(module, FineTuningData(FRAME, cache=str(tmp_path), episodes=2))
    result = module.to_model()
    assert result.lm is model.lm and len(result.trained_rows) == len(FRAME)
    assert list(result.fit(TEXTS[:6], LABELS[:6]).classes_) == list(CODES)

    texts, spans = tagged(18)
    module = TaggerModule(model)
    data = SpanEpisodes(pd.DataFrame({"text": texts, "label": spans}), 2, 1, cache=str(tmp_path))
    trainer().fit(module, data)
    assert module.to_model().fit(texts[:8], spans[:8]).extract(texts[8:9])[0]


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj"]])
def test_lora_leaves_a_vision_tower_alone_and_loads_again(targets, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 28, "patch_size": 14}
    config = Gemma3Config(text_config=tiny_config("gemma3_text", **MIXED), vision_config=vision, mm_tokens_per_image=4)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "lm")
    tiny_tokenizer().save_pretrained(tmp_path / "lm")
    lora = {"r": 2, "target_modules": targets, "exclude_modules": ["up_proj"]}
    module = LMModule(tmp_path / "lm", "mean", lora=lora, lora_learning_rate=0.1, dtype="float32")
    adapted = [name for name, weight in module.lm.named_parameters() if weight.requires_grad]
    assert adapted and not any(part in name for name in adapted for part in ("vision", "projector", "up_proj"))
    trainer().fit(module, episodes())
    result = module.to_model()
    assert type(result) is AutoBatchICL
    result.save_pretrained(tmp_path / "saved")
    assert_allclose(answers(AutoBatchICL.from_pretrained(tmp_path / "saved")), answers(result), atol=1e-5)


@pytest.mark.parametrize(("stored", "loaded"), [(torch.float32, torch.bfloat16), (torch.float16, torch.float32)])
def test_a_named_lm_is_loaded_once_in_the_dtype_that_it_trains_in(stored, loaded, tmp_path, monkeypatch):
    tiny_model().to(stored).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    asked, load = [], loading.load
    monkeypatch.setattr(loading, "best_dtype", lambda *_: torch.bfloat16)
    monkeypatch.setattr(loading, "load", lambda location, options: asked.append(options) or load(location, options))
    result = LMModule(tmp_path, model_kwargs={"attn_implementation": "eager"}).to_model()
    assert [(each.dtype, each.model_kwargs) for each in asked] == [(loaded, {"attn_implementation": "eager"})]
    assert result.lm.dtype == loaded


def test_an_lm_in_four_bits_is_trained_through_without_a_copy(model_folder):
    quantised = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    lm = AutoModelForCausalLM.from_pretrained(model_folder, quantization_config=quantised, device_map="cpu")
    module = LMModule(wrap(lm), Scaled(), lora=LORA)
    theirs = lm.model.layers[0].mlp.up_proj.weight
    ours = module.engine.backbone.blocks[0].mlp.up_proj.base_layer.weight
    assert ours.data_ptr() == theirs.data_ptr() and ours.quant_state is not theirs.quant_state
    trainer().fit(module, episodes())
    assert all(weight.any() for name, weight in module.to_model().lm.named_parameters() if "lora_B" in name)


def test_an_episode_that_runs_out_of_memory_gives_the_same_gradient_with_checkpointing(monkeypatch):
    class Gradient(Callback):
        def on_after_backward(self, trainer, module):
            self.values = torch.cat([each.grad.flatten() for each in module.parameters() if each.grad is not None])

    def gradient(has_room):
        def loss(logits, targets):
            if not has_room(module):
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return cross_entropy(logits, targets)

        torch.manual_seed(0)
        module, watcher = LMModule(wrap(), "mean", loss, LORA), Gradient()
        trainer(max_steps=1, callbacks=[watcher], num_sanity_val_steps=0).fit(module, episodes())
        return watcher.values, module.to_model().route

    usual, route = gradient(lambda module: True)
    with pytest.warns(UserWarning, match="goes on with gradient checkpointing"):
        retried, route_after_retry = gradient(lambda module: module.gradient_checkpointing)
    assert (retried - usual).norm() < 1e-3 * usual.norm() and route == route_after_retry == "packed"
    with pytest.raises(MemoryError, match="Lower shots"), pytest.warns(UserWarning, match="checkpointing"):
        gradient(lambda module: False)


def test_a_new_adapter_is_left_out_once_training_is_undone():
    module = LMModule(wrap(), "mean", lora=LORA)
    module.restore(module.trained_state())
    assert not module.to_model().engine.backbone.adapters and module.engine.backbone.adapters


@pytest.mark.parametrize("aggregator", ["attention", f"{__name__}:Scaled"])
def test_finetune_takes_any_aggregator_and_train_takes_a_dict(aggregator, model_folder, labelled_file, tmp_path):
    settings = {
        "data": {"file": labelled_file, "episodes": 2, "validation_episodes": 1, "queries": 2, "max_classes": 2},
        "data.instruction": None,
        "model.aggregator": aggregator,
        "model.base_model": model_folder,
        "trainer": {"max_epochs": 1, "default_root_dir": tmp_path, "enable_progress_bar": False},
        "keep": "last",
        "config": "finetune",
    }
    try:
        saved = json.loads((train(settings) / "batchicl_config.json").read_text())
    finally:
        registry.REGISTRY.pop("Scaled", None)
    assert saved["aggregator"]["name"] == aggregator.rpartition(":")[2]
    assert saved["training"]["kept"] and saved["task"]["instruction"] != "null"


def test_the_command_names_an_unknown_flag_in_one_line(tmp_path, capsys):
    assert command("finetune", tmp_path, **{"model.agregator": "attention"}) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "agregator" in line
