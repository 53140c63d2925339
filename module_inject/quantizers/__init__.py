"""The ways to choose a weight's format, codes and scales."""

from .calibrated import Calibrator
from .fit import CANDIDATES, Option, choose, measure_divergences
from .replay import Batches, Stop, checked_batches, checksums
from .round_to_nearest import Quantized, quantize_step
from .streamed import Reader, StreamedModel
