# Trains a reader from scratch. This is the first step to the shipped weights, and optional_views.yaml is the second.
# batchicl train --config configs/reader.yaml --data.folder TASK_FOLDERS
seed_everything: 0
trainer:
  default_root_dir: runs/reader
  max_epochs: 2
  accumulate_grad_batches: 8
  gradient_clip_val: 1.0
model:
  class_path: ReaderModule
  init_args:
    learning_rate: 3.0e-3
data:
  class_path: LatentEpisodes
  init_args:
    folder: data/metatrain
    train_tasks: [atis, clinc_domain, clinc_intent, cola, comve, goemotions, language_id, mpqa, nusax_sentiment,
                  poem_sentiment, snips, stackoverflow, tweet_irony, tweet_stance, tweet_valence, xsid_german]
    validation_tasks: [clickbait, customer_reviews, hwu64, sib_topic, sick, tweet_sentiment]
    recipes:
      - {model: HuggingFaceTB/SmolLM2-135M, encoder: sentence-transformers/all-MiniLM-L6-v2, shots: 2, rows: 80, pairs: 0.55, seed: 0}
      - {model: HuggingFaceTB/SmolLM2-360M, encoder: sentence-transformers/all-mpnet-base-v2, shots: 5, rows: 64, pairs: 0.3, seed: 1}
    varied: 0.6
    episodes: 3000
    synthetic_episodes: 100
    validation_episodes: 480
