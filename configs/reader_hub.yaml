# Trains a reader on data sets from the Hugging Face Hub: batchicl train --config configs/reader_hub.yaml
seed_everything: 0
trainer:
  default_root_dir: runs/reader_hub
  max_epochs: 3
  accumulate_grad_batches: 8
  gradient_clip_val: 1.0
model:
  class_path: ReaderModule
data:
  class_path: LatentEpisodes
  init_args:
    train_tasks:
      - {path: cardiffnlp/tweet_eval, subset: irony, instruction: Say whether the tweet is ironic.}
      - {path: cardiffnlp/tweet_eval, subset: stance_climate, instruction: Give the tweet's stance on climate action.}
      - {path: nyu-mll/glue, subset: cola, instruction: Judge the grammar of the sentence.}
      - {path: clinc/clinc_oos, subset: small, label: intent, instruction: Name the intent of the request.}
      - {path: google-research-datasets/poem_sentiment, fields: [verse_text], instruction: Give the sentiment of the verse.}
    validation_tasks:
      - {path: cardiffnlp/tweet_eval, subset: sentiment, instruction: Give the sentiment of the tweet.}
      - {path: Davlan/sib200, subset: eng_Latn, fields: [text], label: category, instruction: Name the topic of the text.}
    recipes:
      - {model: HuggingFaceTB/SmolLM2-360M, shots: 2, seed: 0}
      - {model: HuggingFaceTB/SmolLM2-360M, shots: 6, seed: 1}
    episodes: 1500
    synthetic_episodes: 300
    validation_episodes: 200
