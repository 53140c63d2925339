"""The formats, the quantized tensor, and quantizing and dequantizing it."""

from . import int4, nvfp4
from .api import (
    check_quantized,
    dequantize,
    lies_along_a_row,
    quantize,
    quantize_with_searched_scales,
    selective_dequantize,
)
from .formats import FORMATS, get_format, up_to_bf16
from .gptq import quantize_with_hessians
from .grouping import (
    BLOCK,
    Grouping,
    GroupSize,
    ceil_div,
    has_row_scales,
    parse_group_size,
    scales_shape,
)
from .packing import pack, unpack
from .reference import scales_of_rows
from .slicing import Slicing
from .tensor import QuantizedTensor
