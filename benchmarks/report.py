"""Turns measurements into medians and ratios, a table and a chart."""

import json
from html import escape
from pathlib import Path
from statistics import mean, median
from typing import Any

from job import Job

LABELS = {"tunekit": "tunekit", "trl": "TRL + PEFT", "peft": "transformers + PEFT", "torchtune": "torchtune"}


def flops_per_token(job: Job) -> float:
    """The plain computation's FLOPs, over the timed steps; compare.py says how they are counted."""
    hf = json.loads(Path(job.model, "config.json").read_text())
    hf = hf.get("text_config", hf)
    width, layers, heads = hf["hidden_size"], hf["num_hidden_layers"], hf["num_attention_heads"]
    head_dim = hf.get("head_dim") or width // heads
    attention = head_dim * ((2 + hf.get("attn_output_gate", 0)) * heads + 2 * hf.get("num_key_value_heads", heads))
    weights = layers * 3 * hf["intermediate_size"] + hf["vocab_size"]
    if recurrent := hf.get("layer_types", []).count("linear_attention"):
        keys, values = (hf[f"linear_num_{each}_heads"] * hf[f"linear_{each}_head_dim"] for each in ("key", "value"))
        weights, layers = weights + recurrent * (2 * keys + 3 * values), layers - recurrent
    weights = width * (weights + layers * attention)
    lengths = [len(tokens) for tokens, _ in job.examples()][job.untimed_steps * job.sequences_per_step :]
    flops = mean(
        (4 + 2 * job.dpo) * weights * n + (6 + 2 * job.dpo) * layers * heads * head_dim * n**2 for n in lengths
    )
    return flops / mean(lengths)


def summarise(job: Job, rounds: dict[str, list[dict[str, float]]], product_rate: float) -> dict[str, Any]:
    medians = {name: {key: median(run[key] for run in runs) for key in runs[0]} for name, runs in rounds.items()}
    for values in medians.values():
        values["share_of_product_rate"] = values["tokens_per_second"] * flops_per_token(job) / product_rate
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
    lines = [f"{workload['name']:<22}{'tokens/s':>10}{'peak GB':>9}{'first loss':>12}{'of product rate':>17}"]
    for name, values in workload["medians"].items():
        lines.append(
            f"  {LABELS[name]:<20}{values['tokens_per_second']:>10,.0f}{values['peak_memory_bytes'] / 1e9:>9.2f}"
            f"{values['first_loss']:>12.4f}{values['share_of_product_rate']:>17.0%}"
        )
    lines.append(
        f"  tunekit: {workload['speed_ratio']:.2f}x the faster peer's speed, "
        f"{workload['memory_ratio']:.2f}x the leaner peer's memory"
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
