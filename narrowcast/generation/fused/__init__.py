"""Fused decoder layers: about nine launches each, in place of the model's own code.

A layer is recognised by its modules, and then probed against its own forward pass.
"""

from .fusion import Fusion
from .rotary import FusedRotary
from .structure import Attend, attend, attention_calls
