"""Measure a model or a run with the config's evaluators.

tunekit run evaluate --config evaluate base_model=runs/my_run/001
"""

from tunekit import Config, Plan, instantiate
from tunekit.evaluation import Evaluation

DEFAULTS: dict[str, object] = {"checkpoint": None, "checkpoint_files": None}


def build(cfg: Config) -> Evaluation:
    return Evaluation(
        cfg.base_model,
        instantiate(cfg.evaluators),
        tokenizer=instantiate(cfg.get("tokenizer")),
        output_dir=cfg.output_dir,
        plan=Plan(**cfg.plan),
        settings=cfg.pick("evaluators"),
        **cfg.pick("checkpoint", "checkpoint_files", "device", "dtype", "compile"),
    )
