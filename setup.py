"""Packaging. `narrowcast/` links to the other top-level folders, so they install inside it.

With NARROWCAST_PREBUILD set to compute capabilities, such as "8.0 9.0", the wheel holds the built kernels.
"""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, find_namespace_packages, setup
from setuptools.command.build_py import build_py

ARCHITECTURES = os.environ.get("NARROWCAST_PREBUILD", "").replace(";", " ").split()


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        if ARCHITECTURES:
            folder = Path(self.build_lib, "narrowcast/op_builder/prebuilt").resolve()
            command = [sys.executable, "-B", "-m", "narrowcast", "build", "--arch", *ARCHITECTURES]
            subprocess.run(command, check=True, env=os.environ | {"NARROWCAST_CACHE_DIR": str(folder)})
            for lock in folder.glob("*.lock"):
                lock.unlink()


class Package(Distribution):
    def has_ext_modules(self) -> bool:  # which ties the wheel to this Python and platform
        return bool(ARCHITECTURES)


setup(
    packages=find_namespace_packages(include=["narrowcast", "narrowcast.*"], exclude=["*.__pycache__"]),
    package_data={"": ["*.cpp", "*.cu", "*.cuh", "*.h", "*.json", "py.typed"]},
    cmdclass={"build_py": BuildWithKernels},
    distclass=Package,
)
