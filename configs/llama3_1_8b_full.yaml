# Full fine-tuning of Llama 3.1 8B Instruct, a gated model.
#
#   tunekit run --nproc-per-node 8 full_distributed --config llama3_1_8b_full dataset.data_files=my_chats.jsonl
#
# The model is sharded as far as memory demands. `tunekit cat defaults` lists the other keys.

base_model: meta-llama/Llama-3.1-8B-Instruct  # hub id or folder
output_dir: ${numbered:runs/llama3_1_8b_full}

model:
  _component_: tunekit.models.full_decoder
  source: ${base_model}
tokenizer:
  _component_: tunekit.data.chat_tokenizer
  source: ${base_model}
  max_seq_len: null  # the model's own limit
checkpointer:
  _component_: tunekit.checkpoint.HFCheckpointer
  source: ${base_model}
dataset:
  _component_: tunekit.data.chat_dataset  # recognises the format and the shape
  data_files: ${sample:requests.jsonl}
  train_on_input: false

loss:
  _component_: tunekit.losses.ChunkedCrossEntropy
optimizer:
  _component_: torch.optim.AdamW
  lr: 1e-5
  weight_decay: 0.01
  fused: true
lr_scheduler:
  _component_: tunekit.optim.cosine_with_warmup
  num_warmup_steps: null  # a small share of the run

clip_grad_norm: 1.0
epochs: 1
batch_size: 2
gradient_accumulation_steps: 1
device: auto
dtype: auto
