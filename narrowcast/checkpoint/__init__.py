"""Reads and writes checkpoints. It needs transformers, which is optional, so import it where it is used."""

from .conversion import Conversion
from .directory import locked
from .formats import Quantization, encoder_of
from .loading import Loader, Pretrained
from .meta import meta_model, take_quantization
from .reader import Checkpoint
from .saving import save_gathered, save_pretrained
from .source import TOKENIZER_FILES, Source
from .streaming import LayerWriter
