# Trains the attention aggregator for one LM: batchicl train --config attention --data.folder TASK_FOLDERS
seed_everything: 0
trainer:
  default_root_dir: runs/attention
  max_epochs: 3
  gradient_clip_val: 1.0
model:
  class_path: LMModule
  init_args:
    base_model: HuggingFaceTB/SmolLM2-360M
    aggregator: attention
    learning_rate: 2.0e-2
    weight_decay: 0.01
data:
  class_path: TextEpisodes
  init_args:
    episodes: 16
    validation_episodes: 6
    shots: [3, 4]
    max_classes: 3
    queries: 6
    noisy_episodes: 0.5
