"""What every op needs: argument checks, launching, the device error flags and registration with PyTorch."""

from .capture import capture_lock, synchronize
from .checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_device,
    check_dtype,
    check_tensor,
    full_precision,
    is_traced,
    needs_gradient,
    suggestion,
)
from .errors import DeviceError, check_errors, error_flags
from .graphs import CaptureStream, capture_graphs, check_no_sync, first_sync, free_cached_memory
from .launcher import (
    DTYPE_CODES,
    absent_gpu,
    address,
    aligned,
    integers,
    is_hopper,
    launch,
    launch_all,
    load,
    load_together,
    multiprocessors,
    rows_aligned,
    typed,
)
from .register import register_op
from .upload import upload
