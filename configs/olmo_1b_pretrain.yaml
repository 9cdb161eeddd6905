# Pretraining of OLMo's 1B architecture of June 2023 from random weights, for 200B tokens.
#
#   tunekit tokenize corpus/ --tokenizer EleutherAI/gpt-neox-20b --output tokens/train
#   tunekit tokenize held_out/ --tokenizer EleutherAI/gpt-neox-20b --output tokens/validation
#   tunekit run --nproc-per-node 8 pretrain --config olmo_1b_pretrain
#
# `tunekit cat defaults` lists the other keys.

output_dir: ${numbered:runs/olmo_1b_pretrain}

model:
  _component_: tunekit.models.new_decoder
  vocab_size: 50277
  embedding_size: 50304
  max_seq_len: 2048
  width: 2048
  layers: 16
  heads: 16
  kv_heads: 1
  mlp_ratio: 8
  positions: alibi
  norm: low_precision_layer
  qk_norm: all_heads
  shared_norm: true
  bias: true
tokenizer:
  _component_: tunekit.data.chat_tokenizer
  source: EleutherAI/gpt-neox-20b
  max_seq_len: ${model.max_seq_len}
  chat_template: false
checkpointer:
  _component_: tunekit.checkpoint.RandomWeights
dataset:
  _component_: tunekit.data.token_files
  paths: tokens/train

optimizer:
  _component_: tunekit.optim.LionW
  lr: 1e-4
  betas: [0.9, 0.95]
  weight_decay: 0.01
weight_decay_on: linear
lr_scheduler:
  _component_: tunekit.optim.olmo_cosine
  num_warmup_steps: 2000

clip_grad_norm: 1.0
max_steps: 95367
one_pass: true
drop_last: true
global_batch_size: 1024
device: auto
dtype: auto
speed_window: 20

save_every_n_steps: 1000
save_every_n_minutes: 60
save_unsharded_every_n_steps: 10000

eval_every_n_steps: 1000
evaluators:
  - {_component_: tunekit.evaluation.Perplexity, label: validation, paths: tokens/validation}
  - {_component_: tunekit.evaluation.Downstream, task: piqa}
  - {_component_: tunekit.evaluation.Downstream, task: hellaswag}
  - {_component_: tunekit.evaluation.Downstream, task: winogrande}
  - {_component_: tunekit.evaluation.Downstream, task: openbook_qa}
  - {_component_: tunekit.evaluation.Downstream, task: sciq}
  - {_component_: tunekit.evaluation.Downstream, task: arc_easy}
  - {_component_: tunekit.evaluation.Downstream, task: copa}
  - {_component_: tunekit.evaluation.Downstream, task: rte}
  - {_component_: tunekit.evaluation.Downstream, task: commitment_bank}
  - {_component_: tunekit.evaluation.Downstream, task: mrpc}
  - {_component_: tunekit.evaluation.Downstream, task: sst2}
