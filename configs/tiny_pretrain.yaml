# Pretraining of a tiny Llama from random weights, in a few minutes on a laptop.
#
#   tunekit run pretrain --config tiny_pretrain
#   tunekit run generate --config generate base_model=runs/tiny_pretrain/001 prompt="A clever otter"
#
# It downloads only a tokenizer. `tunekit cat defaults` lists the other keys.

output_dir: ${numbered:runs/tiny_pretrain}

model:
  _component_: tunekit.models.new_decoder
  vocab_size: 49152
  max_seq_len: 128
  width: 96
  layers: 3
  heads: 3
tokenizer:
  _component_: tunekit.data.chat_tokenizer
  source: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: false  # the result continues plain text
checkpointer:
  _component_: tunekit.checkpoint.RandomWeights
dataset:
  _component_: tunekit.data.text_dataset  # for a large corpus, see tunekit.data.token_files
  data_files: ${sample:stories.jsonl}
  frame: "{text}{eos}"
  join: false
  block_size: ${model.max_seq_len}

optimizer:
  _component_: torch.optim.AdamW
  lr: 3e-3
  weight_decay: 0.1
  fused: true
weight_decay_on: linear
lr_scheduler:
  _component_: tunekit.optim.cosine_with_warmup

clip_grad_norm: 1.0
max_steps: 400
global_batch_size: 8
log_every_n_steps: 20
device: auto
dtype: auto
