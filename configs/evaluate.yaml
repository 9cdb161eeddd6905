# For the evaluate recipe.
#
#   tunekit run evaluate --config evaluate base_model=runs/my_run/001

base_model: HuggingFaceTB/SmolLM2-135M-Instruct  # a run's folder, an adapter, a model's folder or a hub id
checkpoint: null    # of a run: best, or a step; null is the final weights
output_dir: ${numbered:runs/evaluate}  # gets results.json

task_source: null   # a folder that holds the tasks below; null is the hub
max_batches: null   # of 8 questions each, for a quick look; null is all

evaluators:
  - {_component_: tunekit.evaluation.Downstream, task: arc_easy, source: "${task_source}", max_batches: "${max_batches}"}
  - {_component_: tunekit.evaluation.Downstream, task: piqa, source: "${task_source}", max_batches: "${max_batches}"}
  - {_component_: tunekit.evaluation.Downstream, task: winogrande, source: "${task_source}", max_batches: "${max_batches}"}
  - {_component_: tunekit.evaluation.Downstream, task: hellaswag, source: "${task_source}", max_batches: "${max_batches}"}
  # - {_component_: tunekit.evaluation.Perplexity, label: held_out, paths: [held_out.npy]}
  # - {_component_: tunekit.evaluation.MultipleChoice, label: mine, data_files: questions.jsonl}
  # - {_component_: tunekit.evaluation.LMEval, tasks: [gsm8k], limit: 100}  # needs the lm-eval extra

device: auto
dtype: auto         # fp32 on a CPU where that fits easily, else bf16
