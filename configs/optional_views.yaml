# Trains the weights of the views for an encoder and for pairs. This is the second step to the shipped weights:
# batchicl train --config optional_views --data.folder TASK_FOLDERS --model.start_from runs/reader/model
seed_everything: 0
trainer:
  default_root_dir: runs/optional_views
  max_epochs: 2
  accumulate_grad_batches: 8
  gradient_clip_val: 1.0
model:
  class_path: ReaderModule
  init_args:
    start_from: shipped
    only_optional_views: true
    learning_rate: 3.0e-2
    weight_decay: 0.0
data:
  class_path: LatentEpisodes
  init_args:
    folder: data/metatrain
    train_tasks: [answer_selection, comve, sts_definitions, sts_headlines, sts_students,
                  atis, clinc_domain, clinc_intent, goemotions, language_id, stackoverflow, tweet_stance]
    validation_tasks: [hwu64, sick]
    recipes:
      - {model: HuggingFaceTB/SmolLM2-135M, encoder: sentence-transformers/all-MiniLM-L6-v2, shots: 4, rows: 96, pairs: 1.0, seed: 0}
      - {model: HuggingFaceTB/SmolLM2-360M, encoder: sentence-transformers/all-MiniLM-L6-v2, shots: 8, rows: 80, pairs: 0.3, seed: 1}
    varied: 0.3
    episodes: 2000
    validation_episodes: 80
