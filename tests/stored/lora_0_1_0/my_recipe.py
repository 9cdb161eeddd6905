"""Fine-tune with LoRA on one device.

`build` only describes the run: nothing is loaded or written before `run()`. Copy this file with `tunekit cp`, and give
the copy top-level config keys of its own in a `DEFAULTS` dict.
"""

from functools import partial

from tunekit import Config, Plan, Trainer, instantiate
from tunekit.data import Loader, hold_out
from tunekit.export import Export
from tunekit.losses import Objective
from tunekit.parallel import Engine, Reference
from tunekit.preflight import Preflight
from tunekit.report import Report
from tunekit.training import Checkpoint, Evaluate, Log, Measure, Progress, RunFolder, Save, Validate

ENGINE = "device", "dtype", "compile", "enable_activation_checkpointing", "enable_activation_offloading"
ORDER = "global_batch_size", "epochs", "max_steps", "max_steps_per_epoch", "shuffle", "seed", "drop_last", "one_pass"
VALIDATION = "run_val_every_n_steps", "metric_rows", "best_metric", "early_stopping_patience", "report_samples"
SAVING = "save_every_n_steps", "save_every_n_minutes", "keep_last_n_checkpoints", "time_limit"
UNSHARDED = "save_unsharded_every_n_steps", "keep_last_n_unsharded"


def build(cfg: Config, *, objective: Objective | None = None, reference: Reference | None = None) -> Trainer:
    """The recipes dpo and distill pass their own loss, and a frozen model that it compares with."""
    tokenizer = instantiate(cfg.tokenizer, start_date=cfg.start_date)
    dataset, dataset_val = instantiate(cfg.dataset, tokenizer), instantiate(cfg.dataset_val, tokenizer)
    train, validation = hold_out(dataset, cfg.val_fraction, dataset_val)
    return Trainer(
        engine=Engine(instantiate(cfg.model), Plan(**cfg.plan), reference=reference, **cfg.pick(*ENGINE)),
        checkpointer=instantiate(cfg.checkpointer),
        tokenizer=tokenizer,
        data=Loader(train, **cfg.pick(*ORDER)),
        validation=validation,
        objective=objective or instantiate(cfg.loss),
        optimizer=partial(instantiate, cfg.optimizer),  # parameters exist only after loading
        schedule=partial(instantiate, cfg.lr_scheduler),
        folder=RunFolder(
            cfg.output_dir,
            cfg.to_dict(),
            resume=cfg.resume_from_checkpoint,
            load_path=cfg.load_path,
            overwrite=cfg.save_overwrite,
        ),
        **cfg.pick("clip_grad_norm", "weight_decay_on", "dry_run", "seed"),
        # Called in this order: those that add metrics, those that show them, those that save.
        hooks=[
            Preflight(),
            instantiate(cfg.profiler),
            Validate(instantiate(cfg.metrics), **cfg.pick(*VALIDATION)),
            Evaluate(instantiate(cfg.evaluators), eval_every_n_steps=cfg.eval_every_n_steps),
            Measure(**cfg.pick("log_peak_memory_stats", "speed_window")),
            *instantiate(cfg.hooks),
            Log(instantiate(cfg.metric_logger), every_n_steps=cfg.log_every_n_steps),
            Progress(every_n_steps=cfg.log_every_n_steps),
            Checkpoint(**cfg.pick(*SAVING, *UNSHARDED)),
            Save(adapter_only=cfg.save_adapter_weights_only),
            Report(),
            Export(instantiate(cfg.export)),
        ],
    )
