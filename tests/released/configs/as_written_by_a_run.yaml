# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks:
  - class_path: lightning.pytorch.callbacks.EarlyStopping
    init_args:
      monitor: validation/log_loss
      min_delta: 0.0
      patience: 3
      verbose: false
      mode: min
      strict: true
      check_finite: true
      stopping_threshold: null
      divergence_threshold: null
      check_on_train_epoch_end: null
      log_rank_zero_only: false
  fast_dev_run: false
  max_epochs: 3
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: runs/written
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: batchicl.train.lm_module.LMModule
  init_args:
    aggregator: reader
    lora:
      r: 8
      lora_alpha: 16
      target_modules: all-linear
    lora_learning_rate: 0.0005
    dtype: float32
    answer_tokens: 3
    chat: null
    base_model: HuggingFaceTB/SmolLM2-360M
    start_from: shipped
    options: null
    learning_rate: 0.0003
    weight_decay: 0.01
data:
  class_path: batchicl.train.text_data.TextEpisodes
  init_args:
    episodes: 32
    validation_episodes: 16
    shots:
    - 2
    - 3
    max_classes: 4
    queries: 12
    noisy_episodes: 0.0
    wrong_labels: 0.25
    file: null
    folder: null
    train_tasks: []
    validation_tasks: []
    text_columns: null
    label_column: null
    kind: null
    instruction: null
    template: null
    seed: 0
keep: best
optimizer: null
lr_scheduler: null
