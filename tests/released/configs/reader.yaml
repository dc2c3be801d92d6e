# Makes the shipped weights: batchicl train --config configs/reader.yaml --data.folder TASK_FOLDERS
seed_everything: 0
trainer:
  default_root_dir: runs/reader
  max_epochs: 2
  accumulate_grad_batches: 8
  gradient_clip_val: 1.0
model:
  class_path: ReaderModule
data:
  class_path: LatentEpisodes
  init_args:
    folder: data/metatrain
    train_tasks: [atis, clinc_domain, clinc_intent, cola, goemotions, language_id, mpqa, nusax_sentiment,
                  poem_sentiment, snips, stackoverflow, tweet_irony, tweet_stance]
    validation_tasks: [clickbait, customer_reviews, hwu64, sib_topic, sick, tweet_sentiment]
    recipes:
      - {model: HuggingFaceTB/SmolLM2-360M, shots: 2, seed: 0}
      - {model: HuggingFaceTB/SmolLM2-360M, shots: 6, seed: 1}
      - {model: HuggingFaceTB/SmolLM2-135M, shots: 3, seed: 2}
      - {model: HuggingFaceTB/SmolLM2-135M, shots: 2, seed: 3, context: zero_shot}
      - {model: openai-community/gpt2, shots: 4, seed: 4}
    episodes: 2600
    synthetic_episodes: 200
    validation_episodes: 600
