"""The mixture-of-experts layer, and the cache of offloaded experts."""

from .api import moe, run_experts
from .expert_cache import COUNTS, MAX_EXPERTS, copy_to_host, fetch_experts, in_order, new_cache
from .experts import Experts
from .permute import combine, dispatch, sort_by_expert
