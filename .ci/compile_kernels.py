"""Builds and loads every op for every architecture that it supports."""

from narrowcast.op_builder.all_ops import ALL_OPS

ARCHITECTURES = (80, 89, 90, 100, 120)

for builder_class in ALL_OPS:
    builder = builder_class(ARCHITECTURES)
    builder.load()
    print(
        builder.name,
        *(flag.rpartition("=")[2] for flag in builder.nvcc_args() if flag.startswith("-gencode")),
    )
