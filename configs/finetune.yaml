# Fine-tunes the shipped reader, with the LM frozen: batchicl train --config finetune --data.file labelled.csv
# With several tasks or --data.recipes, the reader is trained on few-shot episodes.
# With --model.aggregator and any other aggregator, the name finetune stands for finetune_through_lm.
seed_everything: 0
trainer:
  default_root_dir: runs/finetune
  max_epochs: 6
  accumulate_grad_batches: 8
  gradient_clip_val: 1.0
  callbacks:
    - class_path: EarlyStopping
      init_args: {monitor: validation/log_loss, patience: 3}
model:
  class_path: FineTuningModule
  init_args:
    base_model: HuggingFaceTB/SmolLM2-360M
    start_from: shipped
    learning_rate: 2.0e-3
data:
  class_path: FineTuningData
  init_args:
    validation_episodes: 100
