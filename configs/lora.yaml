# Trains a LoRA adapter for one task: batchicl train --config lora --data.file labelled.csv
# With several tasks or --data.shots, the adapter is trained on few-shot episodes, together with the shipped reader.
# For spans, it is trained on episodes together with the shipped tagger.
# A step on one task's rows is split to fit the device's memory. --model.pass_tokens sets the size of the parts by hand.
seed_everything: 0
trainer:
  default_root_dir: runs/lora
  max_epochs: 3
  gradient_clip_val: 1.0
model:
  class_path: AdapterModule
  init_args:
    base_model: HuggingFaceTB/SmolLM2-360M
    aggregator: reader
    start_from: shipped
    learning_rate: 3.0e-4
    weight_decay: 0.01
    lora: {r: 16, lora_alpha: 32, target_modules: all-linear}
    lora_learning_rate: 5.0e-4
data:
  class_path: AdapterData
