"""Writes a trained model for other runtimes, and checks each export in its own."""

from tunekit.export.gguf_format import GGUF
from tunekit.export.hf_format import HF
from tunekit.export.hook import Export
from tunekit.export.onnx_format import ONNX

__all__ = ["GGUF", "HF", "ONNX", "Export"]
