"""Choosing tokens from logits."""

from .api import has_kernel, sample
from .state import Chosen, Download, Mailbox, SamplingParams, SamplingState, Warpers
