"""Decides what happens to each weight before the model is touched, and reports it."""

from .discovery import REWRITTEN, TOWER, Site, find_sites, tower_of
from .exchanges import Exchanges, Link, count_exchanges
from .gpus import GPUS, Gpu
from .memory import (
    Budget,
    Footprint,
    JobMemory,
    Memory,
    Placement,
    check_fits,
    explain,
    find_remedies,
    forecast_report,
    make_budget,
    packed_bytes,
    pool_limit,
)
from .offload import check_offload, gpu_memory, make_caches
from .plan import Plan, Step, check_values, make_plan, running_device
from .report import Calibration, Report, make_report, size_text, whole_bytes
from .rules import Rules
from .split import Split, plan_split
from .unwrapped import planned_steps, unwrapped
