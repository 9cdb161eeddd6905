base_model: base
output_dir: run
model:
  _component_: tunekit.models.lora_decoder
  source: base
  lora_attn_modules:
  - q_proj
  - v_proj
  - output_proj
  apply_lora_to_mlp: true
  lora_rank: 8
  lora_alpha: 16
  lora_dropout: 0.1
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
plan:
  microbatch_tokens: 100
  share_prefixes: true
  recompute: null
  replicate: null
  shard: null
  shard_stage: null
  tensor: 1
  pipeline: 1
  offload: null
config_version: 1
clip_grad_norm: null
weight_decay_on: all
max_steps_per_epoch: null
shuffle: true
drop_last: false
one_pass: false
dry_run: false
start_date: '2026-12-30'
dataset_val: null
metrics: []
metric_rows: 32
best_metric: val_loss
early_stopping_patience: null
evaluators: []
eval_every_n_steps: null
resume_from_checkpoint: false
save_every_n_minutes: 10.0
keep_last_n_checkpoints: 2
save_unsharded_every_n_steps: null
keep_last_n_unsharded: null
load_path: null
save_overwrite: false
time_limit: null
compile: false
enable_activation_checkpointing: null
enable_activation_offloading: false
save_adapter_weights_only: false
export: []
metric_logger: null
log_every_n_steps: 1
log_peak_memory_stats: true
speed_window: null
hooks: []
profiler:
  _component_: tunekit.training.Profiler
  enabled: false
