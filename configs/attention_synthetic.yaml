# Trains the attention aggregator from its initial weights, with no data: batchicl train --config attention_synthetic
seed_everything: 0
trainer:
  default_root_dir: runs/attention_synthetic
  max_epochs: 3
  gradient_clip_val: 1.0
model:
  class_path: LMModule
  init_args:
    base_model: HuggingFaceTB/SmolLM2-135M
    aggregator: attention
    # On these tasks, a 1-shot run has copied its example's label by this late layer, so no steering is needed.
    options: {layer: 28, steer: false, rank: 8}
    learning_rate: 0.15
    weight_decay: 0.01
data:
  class_path: TextEpisodes
  init_args:
    synthetic: 16
    episodes: 14
    validation_episodes: 12
    shots: [2, 2]
    queries: 6
