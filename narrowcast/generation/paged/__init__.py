"""Generation over one pool of pages: requests -> Scheduler -> ForwardBatch -> Runner -> Sampler."""

from .batch import Request, to_device
from .continuous import run_requests
from .engine import PagedEngine, Probes
from .lockstep import Lockstep, PaddedPrompts
from .processors import Processors
