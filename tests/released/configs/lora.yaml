# Trains a LoRA adapter together with the shipped reader: batchicl train --config lora --data.file labelled.csv
# For the attention aggregator, add: --model.aggregator attention --model.start_from null
seed_everything: 0
keep: best
trainer:
  default_root_dir: runs/lora
  max_epochs: 3
  gradient_clip_val: 1.0
  callbacks:
    - class_path: EarlyStopping
      init_args: {monitor: validation/log_loss, patience: 3}
model:
  class_path: LMModule
  init_args:
    base_model: HuggingFaceTB/SmolLM2-360M
    aggregator: reader
    start_from: shipped
    learning_rate: 3.0e-4
    weight_decay: 0.01
    lora: {r: 8, lora_alpha: 16, target_modules: all-linear}
    lora_learning_rate: 5.0e-4
data:
  class_path: TextEpisodes
  init_args:
    episodes: 32
    validation_episodes: 16
    shots: [2, 3]
    max_classes: 4
    queries: 12
