# The second step of the shipped weights, after reader.yaml:
# batchicl train --config pairs --data.folder TASK_FOLDERS --model.start_from runs/reader/model
seed_everything: 0
trainer:
  default_root_dir: runs/pairs
  max_epochs: 2
  accumulate_grad_batches: 8
  gradient_clip_val: 1.0
model:
  class_path: ReaderModule
  init_args:
    start_from: shipped
    only_pairs: true
    learning_rate: 3.0e-2
    weight_decay: 0.0
data:
  class_path: LatentEpisodes
  init_args:
    folder: data/metatrain
    train_tasks: [answer_selection, comve, sts_definitions, sts_headlines, sts_students]
    validation_tasks: [sick]
    recipes:
      - {model: HuggingFaceTB/SmolLM2-135M, encoder: sentence-transformers/all-MiniLM-L6-v2, shots: 4, rows: 96, seed: 0}
      - {model: HuggingFaceTB/SmolLM2-360M, encoder: sentence-transformers/all-MiniLM-L6-v2, shots: 8, rows: 80, seed: 1}
    varied: 0.3
    episodes: 700
    validation_episodes: 80
