base_model: base
output_dir: run
model:
  _component_: tunekit.models.full_decoder
  source: base
tokenizer:
  _component_: tunekit.data.chat_tokenizer
  source: base
  max_seq_len: null
checkpointer:
  _component_: tunekit.checkpoint.HFCheckpointer
  source: base
dataset:
  _component_: tunekit.data.chat_dataset
  data_files: data.jsonl
  train_on_input: false
loss:
  _component_: tunekit.losses.ChunkedCrossEntropy
optimizer:
  _component_: torch.optim.AdamW
  lr: 0.01
  weight_decay: 0.01
  fused: true
lr_scheduler:
  _component_: tunekit.optim.cosine_with_warmup
  num_warmup_steps: null
clip_grad_norm: 1.0
epochs: 1
batch_size: 2
gradient_accumulation_steps: 8
device: cpu
dtype: fp32
seed: 0
val_fraction: 0.25
global_batch_size: 3
max_steps: 6
save_every_n_steps: 3
run_val_every_n_steps: 3
report_samples: 0
keep_last_n_checkpoints: null
plan:
  microbatch_tokens: null
  share_prefixes: true
  recompute: null
  replicate: null
  shard: 2
  shard_stage: 3
  tensor: 2
  pipeline: 1
  offload: null
config_version: 1
max_steps_per_epoch: null
shuffle: true
start_date: '2026-12-26'
dataset_val: null
metrics: []
metric_rows: 32
best_metric: val_loss
early_stopping_patience: null
resume_from_checkpoint: false
save_every_n_minutes: 10.0
time_limit: null
compile: false
enable_activation_checkpointing: null
enable_activation_offloading: false
save_adapter_weights_only: false
export: []
metric_logger: null
log_every_n_steps: 1
log_peak_memory_stats: true
hooks: []
profiler:
  _component_: tunekit.training.Profiler
  enabled: false
