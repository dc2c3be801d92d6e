# Trains the tagger's boundary network, with the LM frozen.
# For one task: batchicl train --config tagger --data.file spans.jsonl
# From scratch, on a family of tasks: add --model.start_from null and --data.folder TASK_FOLDERS.
seed_everything: 0
trainer:
  default_root_dir: runs/tagger
  max_epochs: 3
  gradient_clip_val: 1.0
model:
  class_path: TaggerModule
  init_args:
    base_model: HuggingFaceTB/SmolLM2-360M
    start_from: shipped
    learning_rate: 3.0e-3
    weight_decay: 1.0
data:
  class_path: SpanEpisodes
  init_args:
    episodes: 40
    validation_episodes: 8
