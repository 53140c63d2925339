"""Choosing tokens from logits."""

from .api import sample
from .state import Download, SamplingState, Warpers
