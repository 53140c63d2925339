"""DeepSpeed's `FP_Quantize`, on narrowcast's quantizer."""

import math
from typing import Any

import torch

from .. import ops
from ..ops.quant import FORMATS
from ..ops.runtime import FLOAT_DTYPES, check_tensor

SCALE_BYTES = 4
BY_BITS = {12: "fp12_e4m7", 6: "fp6_e3m2", 4: "fp4_e2m1"}  # as in DeepSpeed, whatever `q_mantisa_bits` is
BY_MANTISSA_BITS = {3: "fp8_e4m3", 2: "fp8_e5m2"}


class FP_Quantize:
    """A quantizer that, like DeepSpeed's, remembers the shape and the dtype of its last input.

    A packed tensor has DeepSpeed's shape, but holds all the codes and then all the scales, so that neither
    has to be picked out of it.
    """

    def __init__(self, quantization_config: Any) -> None:
        self.q_config, self.group_size = quantization_config, quantization_config.group_size
        self.orig_shape: torch.Size | None = None
        self.orig_dtype: torch.dtype | None = None
        self.num_groups: int | None = None
        self.scale: torch.Tensor | None = None  # uint8 [groups, 4]
        self._checked: int | None = None  # the address of the last packed tensor that was found sound
        self._last: int | None = None  # the address of the last result of `quantize`
        self._forms: dict[int, set[tuple[torch.Size, torch.dtype]]] = {}  # of the inputs so far, by size

    def quantize(
        self,
        input: torch.Tensor,
        q_bits: int = 8,
        q_mantisa_bits: int = 3,
        stochastic_mode: bool = False,
        return_meta_tensor: bool = False,
    ) -> Any:
        """uint8 [groups, a group's bytes + 4]; or with `return_meta_tensor`, the codes and the scales."""
        format, size = _format(q_bits, q_mantisa_bits), self.group_size
        check_tensor("input", input, FLOAT_DTYPES)
        if size <= 0 or size % 8:
            raise ValueError(f"quantization group_size must be positive and divisible by 8, got {size}")
        if input.numel() % size:
            raise ValueError(f"a tensor of {input.numel()} elements must be divisible by group_size {size}")
        if return_meta_tensor and q_bits != 8:
            raise ValueError(f"return_meta_tensor needs q_bits=8, not {q_bits}")
        groups = input.reshape(input.numel() // size, size)
        q = ops.quantize(groups, format, "row", "stochastic" if stochastic_mode else "nearest")
        self.orig_shape, self.orig_dtype, self.num_groups = input.shape, input.dtype, len(groups)
        self.scale = q.scales.view(torch.uint8)
        self._forms.setdefault(input.numel(), set()).add((input.shape, input.dtype))
        if return_meta_tensor:
            self._last = q.codes.data_ptr()
            return q.codes.view(input.shape), self.scale
        # It is no view, so that a slice of it can be recognised.
        packed = q.codes.new_empty(len(groups), q.codes.shape[1] + SCALE_BYTES)
        torch.cat([q.codes.flatten(), self.scale.flatten()], out=packed.view(-1))
        self._last = packed.data_ptr()
        return packed

    def dequantize(
        self,
        input_q: torch.Tensor,
        fp_out: torch.Tensor | None = None,
        q_bits: int = 8,
        q_mantisa_bits: int = 3,
        scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        shape, dtype = self._form_of(input_q) if fp_out is None else (fp_out.shape, fp_out.dtype)
        q = self._unpack(input_q, scale, _format(q_bits, q_mantisa_bits), 1, shape.numel())
        values = ops.dequantize(q, dtype).view(shape)
        return values if fp_out is None else fp_out.copy_(values)

    def selective_dequantize(
        self,
        input_q: torch.Tensor,
        indexes: torch.Tensor,
        fp_out: torch.Tensor | None = None,
        q_bits: int = 8,
        q_mantisa_bits: int = 3,
        scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        shape, dtype = self._form_of(input_q)
        if len(shape) != 3 or math.prod(shape[1:]) % self.group_size:
            raise ValueError(
                f"the tensor has shape {list(shape)}, but must be 3-D, with whole groups in each slice"
            )
        q = self._unpack(input_q, scale, _format(q_bits, q_mantisa_bits), shape[0], shape[1] * shape[2])
        values = ops.selective_dequantize(q, indexes, dtype if fp_out is None else fp_out.dtype)
        values = values.view(len(values), *shape[1:])
        return values if fp_out is None else fp_out.copy_(values)

    def get_scales(self) -> torch.Tensor:
        """The last input's scales, in fp32 [groups, 1]."""
        self._remembered()
        assert self.scale is not None
        return self.scale.view(torch.float32)

    def to(self, *args: Any, **kwargs: Any) -> None:
        if self.scale is not None:  # its device, but no dtype, which would corrupt the bytes
            self.scale = self.scale.to(self.scale.new_empty(0).to(*args, **kwargs).device)

    def _remembered(self) -> tuple[torch.Size, torch.dtype]:
        if self.orig_shape is None or self.orig_dtype is None:
            raise ValueError(
                "this FP_Quantize has quantized nothing, so it knows no shape; call quantize first"
            )
        return self.orig_shape, self.orig_dtype

    def _form_of(self, packed: torch.Tensor) -> tuple[torch.Size, torch.dtype]:
        """The last input's shape and dtype, unless `packed` may be from an earlier input with others."""
        shape, dtype = self._remembered()
        check_tensor("input_q", packed, (torch.uint8,))
        if len(self._forms.get(shape.numel(), ())) > 1 and packed.data_ptr() != self._last:
            raise ValueError(
                "this FP_Quantize has packed tensors of this size in several shapes or dtypes, and input_q "
                "is not the last; give dequantize an fp_out, or each tensor an FP_Quantize of its own"
            )
        return shape, dtype

    def _unpack(
        self, packed: torch.Tensor, scale: torch.Tensor | None, format: str, slices: int, slice_values: int
    ) -> ops.QuantizedTensor:
        shape = torch.Size((slices, slice_values // self.group_size, self.group_size))
        groups, row_bytes = shape[:2].numel(), FORMATS[format].row_bytes(self.group_size)
        check_tensor("input_q", packed, (torch.uint8,))
        flat, code_bytes = packed.contiguous().view(-1), groups * row_bytes
        codes, scales = (
            (flat[:code_bytes], flat[code_bytes:]) if scale is None else (flat, scale.to(flat.device))
        )
        if (
            slice_values % self.group_size
            or len(codes) != code_bytes
            or scales.nbytes != groups * SCALE_BYTES
        ):
            raise ValueError(
                f"input_q does not hold {slices * slice_values} values in {format}; check q_bits, "
                "and for any but the last tensor that was quantized, pass an fp_out of its shape"
            )
        scales = scales.flatten().clone().view(torch.float32)  # where they lie, they may not be aligned
        if scale is None:
            self._check_whole_and_ours(packed, scales)
        return ops.QuantizedTensor(
            codes.view(*shape[:2], row_bytes), scales.view(*shape[:2], 1), format, shape, "row"
        )

    def _check_whole_and_ours(self, packed: torch.Tensor, scales: torch.Tensor) -> None:
        """Refuses a slice and DeepSpeed's layout. There, codes read as scales, and half are negative."""
        base = packed._base
        is_slice = base is not None and base.shape[1:] == packed.shape[1:] != () and len(base) > len(packed)
        is_capturing = packed.is_cuda and torch.cuda.is_current_stream_capturing()
        if not is_slice and (is_capturing or self._checked == packed.data_ptr()):  # to look waits for the GPU
            return
        if is_slice or (scales <= 0).any():
            raise ValueError(
                "input_q is a slice, or was packed by DeepSpeed's FP_Quantize; pass the whole of what this "
                "class packed, and use selective_dequantize for a part"
            )
        self._checked = packed.data_ptr()


def _format(bits: int, mantissa_bits: int) -> str:
    if not (format := BY_MANTISSA_BITS.get(mantissa_bits) if bits == 8 else BY_BITS.get(bits)):
        raise ValueError(
            f"there is no format of {bits} bits with {mantissa_bits} of mantissa; "
            "q_bits is 4, 6, 12, or 8 with q_mantisa_bits 2 or 3"
        )
    return format
