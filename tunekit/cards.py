"""NVIDIA's common cards, so that a run can be planned for one that is not at hand."""

from typing import NamedTuple


class Card(NamedTuple):
    """The maker's figures. `sustained` is an assumption: the share of the peak FLOP/s that large products reach."""

    name: str
    capability: tuple[int, int]
    memory_mib: int
    half_tflops: float  # dense 16-bit products, summed in fp32
    fp32_tflops: float
    gigabytes_per_second: float
    sustained: float = 0.7

    @property
    def memory(self) -> int:
        return self.memory_mib << 20


CARDS = {
    card.name: card
    for card in (
        Card("T4", (7, 5), 15360, 65, 8.1, 320, sustained=0.45),  # it throttles at 70 W, as the L4 does
        Card("L4", (8, 9), 23034, 121, 30.3, 300, sustained=0.45),
        Card("3090", (8, 6), 24576, 71, 35.6, 936, sustained=0.85),
        Card("4090", (8, 9), 24564, 165, 82.6, 1008, sustained=0.85),
        Card("A100", (8, 0), 81920, 312, 19.5, 2039),
        Card("H100", (9, 0), 81559, 989, 67, 3350),
    )
}
