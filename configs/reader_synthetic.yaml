# Trains a reader with no data and no language model: batchicl train --config configs/reader_synthetic.yaml
seed_everything: 0
trainer:
  default_root_dir: runs/reader_synthetic
  max_epochs: 3
  accumulate_grad_batches: 8
  gradient_clip_val: 1.0
model:
  class_path: ReaderModule
data:
  class_path: LatentEpisodes
  init_args:
    synthetic_episodes: 2000
    validation_episodes: 300
