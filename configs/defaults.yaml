# Every top-level key, with the value it has when a config leaves it out.

config_version: 1
base_model: null                  # hub id or folder; components refer to it as ${base_model}
output_dir: ${numbered:runs/run}  # ${numbered:DIR} is the next free folder of DIR/001, DIR/002, ...

# Components that every config names
model: null
tokenizer: null
checkpointer: null
dataset: null                     # one component, or a list to mix
optimizer: null

loss:
  _component_: tunekit.losses.ChunkedCrossEntropy
lr_scheduler: null                # null keeps the rate constant
clip_grad_norm: null              # the largest gradient norm; null does not clip
weight_decay_on: all              # or linear: not on biases, norms and the embedding

# Length and order
epochs: 1
max_steps: null                   # optimizer steps in all; overrides epochs
max_steps_per_epoch: null
batch_size: 2
gradient_accumulation_steps: 8
global_batch_size: null           # examples in a step; null is batch_size x gradient_accumulation_steps x replicate x shard
shuffle: true
drop_last: false                  # leave out an epoch's last step if it is short
one_pass: false                   # end with the data, even before max_steps
dry_run: false                    # check, load the model and stop
seed: null                        # null draws one, which the run's config.yaml records
start_date: null                  # the date that chat templates print, as 2026-01-31; null is today

# Validation
val_fraction: null                # share held out, by a hash of each row; null is 5% up to 500 rows, 0 is none
dataset_val: null                 # a dataset to validate on, in place of val_fraction
run_val_every_n_steps: null       # null is each epoch or each fifth of the run, at least 10 steps apart
metrics: []                       # score generated replies: tunekit.evaluation.ExactMatch, ValidJSON, RankCorrelation
metric_rows: 32                   # held-out prompts that metrics are measured on
best_metric: val_loss             # picks the best checkpoint; or a metric, such as val_exact_match
early_stopping_patience: null     # end the run after this many validations without a new best
report_samples: 4                 # held-out prompts answered before and after training
evaluators: []                    # tunekit.evaluation.Perplexity, Downstream, MultipleChoice or LMEval
eval_every_n_steps: null          # they also run after the last step; null is only then

# Checkpoints
resume_from_checkpoint: false     # true, or auto: resume if there is a checkpoint
save_every_n_steps: 500           # besides the last step and each new best; null turns it off
save_every_n_minutes: 10          # null turns it off
keep_last_n_checkpoints: 2        # besides the best; null keeps all
save_unsharded_every_n_steps: null  # further checkpoints, whole on any layout; with one at the end
keep_last_n_unsharded: null       # null keeps all
load_path: null                   # a checkpoint to go on from, unless the run resumes from its own
save_overwrite: false             # replace an earlier run in output_dir
time_limit: null                  # save and stop before this is up: seconds, 90m, 1.5h or 01:30:00

# Device and cost
device: auto                      # cpu, cuda, cuda:N, mps or auto
dtype: auto                       # of frozen and saved weights: bf16, fp16 or fp32; auto is bf16, or fp16 on an old GPU
compile: false                    # torch.compile what has no Triton kernel here; on a CPU it needs a C++ compiler
enable_activation_checkpointing: null  # true recomputes whole layers, false nothing; plan.recompute wins
enable_activation_offloading: false    # on CUDA, keep activations in the host's memory
plan:                             # how a step is computed, never what it computes
  microbatch_tokens: null         # tokens in one forward and backward pass; null chooses
  share_prefixes: true            # compute tokens that a step's sequences share once
  recompute: null                 # redone in backward to save memory: none, product, attention, layer; null chooses
  kernels: auto                   # auto is the fastest that pass their check; or triton, or reference
  # replicate x shard x tensor x pipeline is the number of processes. A null degree takes what is left.
  replicate: null                 # copies of the model, each with its own rows
  shard: null                     # processes with their own rows that hold one copy between them
  shard_stage: null               # what they split: 1 optimizer state, 2 gradients too, 3 weights too; null chooses
  tensor: 1                       # processes that split each layer's heads and MLP
  pipeline: 1                     # processes that each hold a run of layers
  offload: null                   # keep what shard_stage splits in the host's memory; null does if nothing else fits

# Output
save_adapter_weights_only: false  # true leaves out the merged model/
export: []                        # after training: tunekit.export.HF, ONNX or GGUF, each verified
metric_logger: null               # beside metrics.jsonl: tunekit.training.WandBLogger, TensorBoardLogger, or a list
log_every_n_steps: 1              # for the terminal and metric_logger; metrics.jsonl has every step
log_peak_memory_stats: true       # adds peak_memory_bytes to the metrics
speed_window: null                # adds tokens_per_second_per_device over this many steps to the metrics
hooks: []                         # further components to call during training
profiler:
  _component_: tunekit.training.Profiler
  enabled: false

# Read only by `tunekit autotune`
autotune:
  # What to try: auto, one value, a list, or {min: 2, max: 8}. These take the place of the same keys under plan.
  replicate: auto
  shard: auto
  shard_stage: auto
  tensor: auto
  pipeline: auto
  micro_batch_size: auto          # rows, which become plan.microbatch_tokens
  recompute: auto
  invalid_strategy: []            # patterns to leave out, such as stage3_mp*
  schedule_prior: []              # patterns to try first
  need_baseline: false            # start from the plan that needs the least memory
  metric: samples_per_second      # tokens_per_second, or a number in each step's metrics
  direction: null                 # maximize or minimize; null minimizes seconds, loss and peak_memory_bytes
  trial_steps: 3                  # timed steps in a trial
  task_limit: 100                 # trials in all
  max_time_per_task: 30m          # a trial that takes longer has failed
  max_search_time: null           # no trial starts after this
  memory_limit: null              # for each device, such as 24GB; null is what is free
  run_best: false                 # go on to train with the winner
  estimate_devices: null          # run nothing, and list the layouts that would fit so many devices
