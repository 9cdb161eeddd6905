"""Prints, as JSON, the device's name and its best matrix-product rate in fp32 and bf16."""

import json
import platform
import sys
import time

import torch


def product_rate(dtype: torch.dtype, device: str) -> float:
    """FLOP/s. The size stops growing once a product is slow, so that emulated bf16 takes seconds, not minutes."""
    best = 0.0
    for size in (256, 512, 1024, 2048, 4096, 8192):
        a, b = torch.randn(2, size, size, dtype=dtype, device=device)
        seconds = float("inf")
        for _ in range(5):
            start = time.perf_counter()
            (a @ b)[0, 0].item()  # reading a value waits for the device
            seconds = min(seconds, time.perf_counter() - start)
        best = max(best, 2 * size**3 / seconds)
        if seconds > 0.03:
            break
    return best


if __name__ == "__main__":
    device = sys.argv[1] if sys.argv[1] != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    name = torch.cuda.get_device_name() if device == "cuda" else cpu
    rates = {"fp32": product_rate(torch.float32, device), "bf16": product_rate(torch.bfloat16, device)}
    print(json.dumps({"device": device, "name": name, "flops_per_second": rates}))
