"""What running requests keep on the device, and how large it may be."""

from .capacity import Capacity, page_and_row_bytes, plan_capacity
from .kv import KVPool, PaddedTokens, QuantizedLayer, UnquantizedLayer
from .states import StatePool, view_of_rows
