"""Finds the compilers, and the GPU architectures to compile for."""

import ctypes
import os
import re
import shutil
import subprocess
from dataclasses import dataclass

import torch

OLDEST_ARCHITECTURE = 80
OLDEST_NVCC = (12, 8)


class BuildError(RuntimeError):
    """An op cannot be built on this machine."""


@dataclass(frozen=True)
class Toolchain:
    nvcc: str
    cxx: str
    release: str  # of nvcc
    versions: str

    def driver_problem(self) -> str | None:
        """Why the visible GPUs cannot run what this builds. Within a major release, any driver can."""
        major, driver = self.release.partition(".")[0], driver_release()
        if driver is None or not major.isdecimal() or int(major) <= driver[0]:
            return None
        return (
            f"{self.nvcc} is release {self.release}, but the driver runs CUDA only up to "
            f"{driver[0]}.{driver[1]}. Update the driver, or set CUDA_HOME to a CUDA {driver[0]} toolkit."
        )


def find_toolchain() -> Toolchain:
    needed = ".".join(map(str, OLDEST_NVCC))
    advice = (
        f"Install the CUDA toolkit, {needed} or newer (https://developer.nvidia.com/cuda-downloads, or "
        "`conda install -c conda-forge cuda-nvcc`), and put nvcc on PATH or set CUDA_HOME to the toolkit."
    )
    home = os.environ.get("CUDA_HOME")
    nvcc = (
        shutil.which(f"{home}/bin/nvcc")
        if home
        else shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    )
    if nvcc is None:
        searched = f"in CUDA_HOME ({home})" if home else "on PATH or in /usr/local/cuda"
        raise BuildError(f"narrowcast compiles its kernels with nvcc, and there is none {searched}. {advice}")
    cxx = shutil.which(wanted_cxx := os.environ.get("CXX", "c++"))
    if cxx is None:
        raise BuildError(
            f"the C++ compiler {wanted_cxx!r} was not found. Install g++ 11 or newer, or set CXX."
        )

    versions = "".join(subprocess.check_output([tool, "--version"], text=True) for tool in (nvcc, cxx))
    release = re.search(r"release (\d+)\.(\d+)", versions)
    if release and (int(release[1]), int(release[2])) < OLDEST_NVCC:
        raise BuildError(f"{nvcc} is {release[0]}, which is too old. {advice}")
    return Toolchain(nvcc, cxx, f"{release[1]}.{release[2]}" if release else "unknown", versions)


def driver_release() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs, as nvidia-smi shows it; None without an NVIDIA GPU."""
    if not torch.cuda.is_available() or torch.version.cuda is None:
        return None
    version = ctypes.c_int()
    failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return None if failed else (version.value // 1000, version.value % 1000 // 10)


def target_architectures() -> list[int]:
    """Compute capabilities, as 90 for 9.0: the visible GPUs', or without any, TORCH_CUDA_ARCH_LIST's."""
    if torch.cuda.is_available():
        pairs = [torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())]
    else:
        pairs = re.findall(r"(\d+)\.(\d)", os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    return sorted({int(major) * 10 + int(minor) for major, minor in pairs})
