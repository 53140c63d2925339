"""The memory that DeepSpeed takes for the parameters that it trains."""

from ..module_inject.config import ConfigError
from ..module_inject.planning import Footprint, Placement, Plan, forecast_report
from ..ops.quant import ceil_div
from .dry_run import DryRun

FP32 = 4
MOMENTS = {"adagrad": 1, "lion": 1, "sgd": 1}  # for each parameter; the others have Adam's two
ZERO_DEFAULTS = {
    "reduce_bucket_size": 5 * 10**8,
    "stage3_max_live_parameters": 10**9,
    "sub_group_size": 10**9,
}


class TrainingMemory:
    """One rank's training, apart from where DeepSpeed puts it."""

    def __init__(self, plan: Plan, run: DryRun, activations: int, graph_pool: int) -> None:
        self.settings, self.run, self.activations = plan.settings, run, activations
        self.graph_pool = graph_pool  # which is not free in the optimizer's step
        self.parameters = sum(parameter.numel() for parameter in run.trained)
        self.itemsize = max(
            run.trained, key=lambda parameter: parameter.numel()
        ).itemsize  # of a gradient too
        self.weight_bytes = forecast_report(plan).bytes_after

    def __call__(self, placement: Placement) -> Footprint:
        get, itemsize = self.settings.get, self.itemsize
        stage = 3 if placement.sharded else self.settings.stage if self.settings.stage in (1, 2) else 0
        everywhere = self.parameters + self.run.adapters_elsewhere
        shard = ceil_div(everywhere, placement.ranks) if stage else self.parameters
        has_master = stage > 0 or self.settings.dtype is not None
        state = (has_master + MOMENTS.get(str(get("optimizer.type")).lower(), 2)) * FP32 * shard
        gradients, in_step = self._gradients(stage, shard, has_master)

        buckets = (stage > 0) + (stage in (1, 2) and get("zero_optimization.overlap_comm") is True)
        buffers = buckets * itemsize * self._size("reduce_bucket_size")
        if stage == 3 and (placement.ranks > 1 or placement.offloaded):  # gathered weights that it keeps
            buffers += min(itemsize * self._size("stage3_max_live_parameters"), self.weight_bytes)

        host = 0
        if stage and (device := get("zero_optimization.offload_optimizer.device")) in ("cpu", "nvme"):
            host = (state + FP32 * shard) * (device == "cpu") + itemsize * shard
            state, in_step, gradients = 0, 0, gradients * (stage == 1)
        parts = {
            "adapters": bool(self.run.adapters) * itemsize * (shard if stage == 3 else self.parameters),
            "gradients": gradients,
            "optimizer_state": state,
            "zero_buffers": buffers,
            "activations": self.activations + self.graph_pool,
            # Only what it needs beyond the memory that is free by then.
            "optimizer_step": max(in_step - gradients - self.activations - buffers * (stage < 3), 0),
        }
        return Footprint(parts, host)

    def _gradients(self, stage: int, shard: int, has_master: bool) -> tuple[int, int]:
        """Their bytes in the backward pass, and in the step.

        The step casts them to fp32, and makes a copy: a flat one, or torch.optim's of the second moment.
        """
        itemsize = FP32 if self.settings.get("data_types.grad_accum_dtype") == "fp32" else self.itemsize
        whole, own = itemsize * self.parameters, itemsize * shard
        if stage == 0:
            return whole, whole + (has_master + 1) * FP32 * shard
        if stage == 1:
            return whole, max(whole + own, 2 * FP32 * shard)
        if stage == 2:  # a micro-batch's lie beside the sum
            accumulates = self.settings.get("gradient_accumulation_steps") not in (None, 1)
            return own * (1 + accumulates), 2 * FP32 * shard
        return own, own + 2 * FP32 * min(shard, self._size("sub_group_size"))

    def _size(self, key: str) -> int:
        """A number of parameters in the config's `zero_optimization`."""
        given = self.settings.get(f"zero_optimization.{key}")
        if given == "auto" and key == "reduce_bucket_size":  # as the Trainer fills it in
            return int(self.run.model.get_input_embeddings().weight.shape[-1] ** 2)
        try:
            return ZERO_DEFAULTS[key] if given in (None, "auto") else int(float(given))
        except (TypeError, ValueError, OverflowError):
            raise ConfigError(f"zero_optimization.{key} is {given!r}, but must be a number") from None
