# Fine-tunes any aggregator on few-shot episodes, with the LM frozen. The config finetune stands for this one
# if it is given an aggregator other than the reader:
# batchicl train --config finetune --model.aggregator attention --data.file labelled.csv
seed_everything: 0
trainer:
  default_root_dir: runs/finetune
  max_epochs: 3
  gradient_clip_val: 1.0
model:
  class_path: LMModule
  init_args:
    base_model: HuggingFaceTB/SmolLM2-360M
    aggregator: attention
    start_from: shipped
    learning_rate: 1.0e-2
    weight_decay: 0.01
data:
  class_path: TextEpisodes
  init_args:
    episodes: 32
    validation_episodes: 16
