# Trains the attention aggregator from its initial weights, with no data: batchicl train --config attention_synthetic
seed_everything: 0
trainer:
  default_root_dir: runs/attention_synthetic
  max_epochs: 4
  gradient_clip_val: 1.0
model:
  class_path: LMModule
  init_args:
    base_model: HuggingFaceTB/SmolLM2-135M
    aggregator: attention
    learning_rate: 4.0e-2
    weight_decay: 0.01
data:
  class_path: TextEpisodes
  init_args:
    synthetic: 16
    episodes: 10
    validation_episodes: 8
    shots: [3, 3]
    queries: 9
