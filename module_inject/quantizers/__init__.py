"""The ways to choose a weight's codes and scales."""

from .round_to_nearest import quantize_weight, relative_error
