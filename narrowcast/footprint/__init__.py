"""Predicts the memory that a job takes besides the model's weights. It needs transformers."""

from .estimate import estimate
from .job import Generation, Job, Lora, Training
from .remedies import find_job_remedies
