"""Turns measurements into medians and ratios, a table and a chart."""

import json
from html import escape
from itertools import pairwise, takewhile
from pathlib import Path
from statistics import median
from typing import Any

from job import IGNORE, Job

LABELS = {"tunekit": "tunekit", "trl": "TRL + PEFT", "peft": "transformers + PEFT", "torchtune": "torchtune"}


def flops_per_token(job: Job) -> float:
    """The needed FLOPs of the timed steps, over their input tokens; compare.py says how they are counted."""
    hf = json.loads(Path(job.model, "config.json").read_text())
    hf = hf.get("text_config", hf)
    width, layers, heads = hf["hidden_size"], hf["num_hidden_layers"], hf["num_attention_heads"]
    head_dim = hf.get("head_dim") or width // heads
    attention = head_dim * ((2 + hf.get("attn_output_gate", 0)) * heads + 2 * hf.get("num_key_value_heads", heads))
    weights = layers * 3 * hf["intermediate_size"]
    if recurrent := hf.get("layer_types", []).count("linear_attention"):
        keys, values = (hf[f"linear_num_{each}_heads"] * hf[f"linear_{each}_head_dim"] for each in ("key", "value"))
        weights, layers = weights + recurrent * (2 * keys + 3 * values), layers - recurrent
    weights = width * (weights + layers * attention)
    size = job.sequences_per_step
    rows, flops = job.examples()[job.untimed_steps * size :], 0
    for start in range(0, len(rows), size):
        for before, tokens in pairwise([[], *sorted(tokens for tokens, _ in rows[start : start + size])]):
            same = takewhile(lambda pair: pair[0] == pair[1], zip(before, tokens, strict=False))
            shared, length = len(list(same)), len(tokens)
            flops += (4 + 2 * job.dpo) * weights * (length - shared)
            flops += (6 + 2 * job.dpo) * layers * heads * head_dim * (length**2 - shared**2)
    targets = sum(label != IGNORE for _, labels in rows for label in labels)
    flops += (4 + 2 * job.dpo) * width * hf["vocab_size"] * targets
    return flops / sum(len(tokens) for tokens, _ in rows)


def summarise(job: Job, rounds: dict[str, list[dict[str, float]]], product_rate: float) -> dict[str, Any]:
    medians = {name: {key: median(run[key] for run in runs) for key in runs[0]} for name, runs in rounds.items()}
    for values in medians.values():
        values["needed_flops_per_second"] = values["tokens_per_second"] * flops_per_token(job)
        values["share_of_product_rate"] = values["needed_flops_per_second"] / product_rate
    ours, peers = medians["tunekit"], [values for name, values in medians.items() if name != "tunekit"]
    return {
        "name": Path(job.data).stem,
        "examples_per_step": job.examples_per_step,
        "steps": job.steps,
        "untimed_steps": job.untimed_steps,
        "speed_ratio": ours["tokens_per_second"] / max(peer["tokens_per_second"] for peer in peers),
        "memory_ratio": ours["peak_memory_bytes"] / min(peer["peak_memory_bytes"] for peer in peers),
        "medians": medians,
        "rounds": rounds,
    }


def table(workload: dict[str, Any]) -> str:
    titles = f"{'tokens/s':>10}{'peak GB':>9}{'first loss':>12}{'needed GFLOP/s':>16}{'of product rate':>17}"
    lines = [f"{workload['name']:<22}{titles}"]
    for name, values in workload["medians"].items():
        lines.append(
            f"  {LABELS[name]:<20}{values['tokens_per_second']:>10,.0f}{values['peak_memory_bytes'] / 1e9:>9.2f}"
            f"{values['first_loss']:>12.4f}{values['needed_flops_per_second'] / 1e9:>16,.0f}"
            f"{values['share_of_product_rate']:>17.0%}"
        )
    lines.append(
        f"  tunekit: {workload['speed_ratio']:.2f}x the faster peer's speed, "
        f"{workload['memory_ratio']:.2f}x the leaner peer's memory"
    )
    seconds, estimate = workload["medians"]["tunekit"]["seconds"], workload["estimated_seconds"]
    lines.append(
        f"  its steps took {seconds:.1f} s; `tunekit check` estimated {estimate:.1f} s ({estimate / seconds - 1:+.0%})"
    )
    losses = [values["first_loss"] for values in workload["medians"].values()]
    if not all(abs(loss - losses[0]) <= 0.02 * losses[0] for loss in losses):  # more than bf16 explains, or NaN
        lines.append("  WARNING: the first losses differ, so the trainers did not compute the same thing")
    return "\n".join(lines)


def chart(results: dict[str, Any]) -> str:
    """An SVG with no background, in mid tones that read on light and dark pages. Each group has its own scale."""

    def text(x: float, y: float, content: str, bold: bool = False) -> str:
        return f'<text x="{x:.0f}" y="{y}" font-weight="{700 if bold else 400}">{escape(content)}</text>'

    columns = [(150, "tokens_per_second", 1, ",.0f"), (470, "peak_memory_bytes", 1e9, ".2f")]
    parts, y = [text(150, 16, "Tokens/s (more is better)"), text(470, 16, "Peak memory, GB (less is better)")], 16
    for workload in results["workloads"]:
        y += 30
        ratios = f"{workload['speed_ratio']:.1f}x the speed in {workload['memory_ratio']:.2f}x the memory"
        parts.append(text(8, y, f"{workload['name']}: {ratios}", bold=True))
        for name, values in workload["medians"].items():
            y += 20
            parts.append(text(8, y, LABELS[name]))
            for x, key, unit, style in columns:
                width = 240 * values[key] / max(other[key] for other in workload["medians"].values())
                colour = "#2f81f7" if name == "tunekit" else "#8c959f"
                parts.append(f'<rect x="{x}" y="{y - 12}" width="{width:.1f}" height="14" rx="2" fill="{colour}"/>')
                parts.append(text(x + width + 6, y, format(values[key] / unit, style)))
    parts.append(text(8, y + 30, f"LoRA on {Path(results['model']).name}; {results['machine']['name']}"))
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" width="770" height="{y + 40}" viewBox="0 0 770 {y + 40}" '
    return "\n".join([svg + 'font-family="sans-serif" font-size="13" fill="#737b85">', *parts, "</svg>\n"])
