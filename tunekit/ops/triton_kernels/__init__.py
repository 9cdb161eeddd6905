"""Triton kernels, which `tunekit.ops.launch` starts by name. Importing any of them needs Triton.

They are row-wise or elementwise, so they need no tensor cores. Three rules hold throughout:

- Values are widened to fp32 as they are loaded. Triton's interpreter cannot compute in bf16.
- Row numbers are 64-bit, since a tensor may pass 2^31 elements.
- A loop's bound is a constant, and an absent tensor is None.
"""
