# Trains the attention aggregator from its initial weights: batchicl train --config attention --data.folder TASK_FOLDERS
# The result serves any LM. docs/development.md names the tasks and the LM of the weights that ship.
seed_everything: 0
trainer:
  default_root_dir: runs/attention
  max_epochs: 1
  gradient_clip_val: 1.0
model:
  class_path: LMModule
  init_args:
    base_model: HuggingFaceTB/SmolLM2-360M
    aggregator: attention
    learning_rate: 4.0e-2
    weight_decay: 0.01
data:
  class_path: TextEpisodes
  init_args:
    episodes: 48
    validation_episodes: 8
    shots: [2, 4]
    max_classes: 4
    queries: 16
    noisy_episodes: 0.25
