"""The GPUs that can be planned for from any machine."""

from typing import NamedTuple

PCIE_5 = 47e9  # bytes a second from the host, measured on an H100
PCIE_4 = PCIE_5 / 2
RESERVED_MIB = 1024  # for the driver and the CUDA context


class Gpu(NamedTuple):
    name: str
    mebibytes: int  # as nvidia-smi shows them
    bytes_per_second: float  # the maker's figure, of an A100's SXM version; the H100's is measured
    link_bytes_per_second: float
    is_hopper: bool = False  # all that the choice of kernels depends on
    nvlink_bytes_per_second: float | None = None  # out of a card, as the maker gives it

    @property
    def memory(self) -> int:
        return (self.mebibytes - RESERVED_MIB) * 2**20


GPUS = {
    "h100": Gpu("H100", 81559, 3.1e12, PCIE_5, is_hopper=True, nvlink_bytes_per_second=450e9),
    "h100-pcie": Gpu("H100 PCIe", 81559, 2.0e12, PCIE_5, is_hopper=True),
    "h200": Gpu("H200", 143771, 4.8e12, PCIE_5, is_hopper=True, nvlink_bytes_per_second=450e9),
    "b200": Gpu("B200", 183359, 8.0e12, PCIE_5, nvlink_bytes_per_second=900e9),
    "a100-40gb": Gpu("A100 40GB", 40960, 1.555e12, PCIE_4, nvlink_bytes_per_second=300e9),
    "a100-80gb": Gpu("A100 80GB", 81920, 2.039e12, PCIE_4, nvlink_bytes_per_second=300e9),
    "a10g": Gpu("A10G", 23028, 0.6e12, PCIE_4),
    "l4": Gpu("L4", 23034, 0.3e12, PCIE_4),
    "l40s": Gpu("L40S", 46068, 0.864e12, PCIE_4),
    "rtx3090": Gpu("RTX 3090", 24576, 0.936e12, PCIE_4),
    "rtx4090": Gpu("RTX 4090", 24564, 1.008e12, PCIE_4),
    "rtx5090": Gpu("RTX 5090", 32607, 1.792e12, PCIE_5),
    "rtx-a6000": Gpu("RTX A6000", 49140, 0.768e12, PCIE_4),
    "rtx-pro-6000": Gpu("RTX PRO 6000", 97887, 1.792e12, PCIE_5),
    "rtx-pro-6000-server": Gpu("RTX PRO 6000 Server Edition", 97887, 1.597e12, PCIE_5),
}
