"""Packaging. `narrowcast/` links to the other top-level folders, so they install inside it."""

from setuptools import find_namespace_packages, setup

setup(
    packages=find_namespace_packages(include=["narrowcast", "narrowcast.*"], exclude=["*.__pycache__"]),
    package_data={"": ["*.cpp", "*.cu", "*.cuh", "*.h", "py.typed"]},
)
