"""RMSNorm and LayerNorm, computed in fp32 unless asked otherwise. Their outputs are in the dtype of the products."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tunekit.ops.backend import Backend
from tunekit.ops.norm import Norm, add_rms_norm, rms_norm


class RMSNorm(nn.Module):
    """Scales by `offset + weight`."""

    def __init__(self, size: int, eps: float, offset: float = 0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size))
        self.eps, self.offset = eps, offset

    @property
    def values(self) -> Norm:
        return Norm(self.weight, self.eps, self.offset)

    def forward(self, x: Tensor, backend: Backend) -> Tensor:
        return rms_norm(x, self.values, backend)

    def after_adding(self, x: Tensor, update: Tensor | None, backend: Backend) -> tuple[Tensor, Tensor]:
        """The residual stream `x + update`, and its norm."""
        return add_rms_norm(x, update, self.values, backend)


class LayerNorm(nn.Module):
    def __init__(self, size: int, eps: float, *, low_precision: bool) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(size)), nn.Parameter(torch.empty(size))
        self.eps, self.low_precision = eps, low_precision

    def forward(self, x: Tensor, backend: Backend) -> Tensor:
        inner = backend.compute if self.low_precision else torch.float32
        output = F.layer_norm(x.to(inner), self.weight.shape, self.weight.to(inner), self.bias.to(inner), self.eps)
        return output.to(backend.compute)

    def after_adding(self, x: Tensor, update: Tensor | None, backend: Backend) -> tuple[Tensor, Tensor]:
        x = x if update is None else x + update
        return x, self(x, backend)
