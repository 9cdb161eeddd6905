"""Fine-tune with LoRA on one device.

`build` only describes the run: nothing is read, loaded or written before `run()`. Copy this file with `tunekit cp`,
and give the copy top-level config keys of its own in a `DEFAULTS` dict.
"""

from functools import partial

from tunekit import Config, Plan, Trainer, instantiate
from tunekit.data import Loader, hold_out
from tunekit.parallel import Engine
from tunekit.preflight import Preflight
from tunekit.training import Log, PeakMemory, Progress, RunFolder, Save, Validate


def build(cfg: Config) -> Trainer:
    tokenizer = instantiate(cfg.tokenizer, start_date=cfg.start_date)
    train, val = hold_out(
        instantiate(cfg.dataset, tokenizer), cfg.val_fraction, instantiate(cfg.dataset_val, tokenizer)
    )
    return Trainer(
        engine=Engine(
            instantiate(cfg.model),
            Plan(**cfg.plan),
            device=cfg.device,
            dtype=cfg.dtype,
            compile=cfg.compile,
            activation_checkpointing=cfg.enable_activation_checkpointing,
            activation_offloading=cfg.enable_activation_offloading,
        ),
        checkpointer=instantiate(cfg.checkpointer),
        data=Loader(
            train,
            cfg.global_batch_size,
            epochs=cfg.epochs,
            max_steps=cfg.max_steps,
            max_steps_per_epoch=cfg.max_steps_per_epoch,
            shuffle=cfg.shuffle,
            seed=cfg.seed,
        ),
        objective=instantiate(cfg.loss),
        optimizer=partial(instantiate, cfg.optimizer),  # parameters exist only after loading
        schedule=partial(instantiate, cfg.lr_scheduler),
        folder=RunFolder(cfg.output_dir, settings=cfg.to_dict()),
        clip_grad_norm=cfg.clip_grad_norm,
        seed=cfg.seed,
        # Called in this order, so those that add metrics come before those that show them.
        hooks=[
            Preflight(tokenizer, val),
            instantiate(cfg.profiler),
            Validate(val, every_n_steps=cfg.run_val_every_n_steps),
            PeakMemory() if cfg.log_peak_memory_stats else None,
            *instantiate(cfg.hooks),
            Log(instantiate(cfg.metric_logger), every_n_steps=cfg.log_every_n_steps),
            Progress(every_n_steps=cfg.log_every_n_steps),
            Save(tokenizer, adapter_only=cfg.save_adapter_weights_only),
        ],
    )
