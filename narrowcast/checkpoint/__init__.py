"""Reads and writes checkpoints. It needs transformers, which is optional, so import it where it is used."""

from .conversion import Conversion
from .directory import locked, storage_entries
from .formats import Quantization, encoder_of
from .loading import Loader, Pretrained
from .reader import Checkpoint
from .saving import save_gathered, save_pretrained
from .streaming import LayerWriter
