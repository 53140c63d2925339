"""What the checks of tensor and expert parallelism share: configs, inputs and comparisons."""

import copy
import os

import deepspeed
import torch
import torch.distributed as dist

import narrowcast

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device(deepspeed.get_accelerator().device_name(int(os.environ["LOCAL_RANK"])))
# On the CPU, fp32 shows any error. The kernels take 16 bits.
DTYPE, ROUNDING = (torch.bfloat16, 0.02) if DEVICE.type == "cuda" else (torch.float32, 1e-4)
TOKENS = torch.randint(3, 128, (4, 12), generator=torch.Generator().manual_seed(0)).to(DEVICE)
FP8 = {"weights": "fp8", "activations": "unquantized"}
WIDE = {"moe_intermediate_size": 256}  # so that experts are split along it


def tensor_parallel(size, block=FP8):
    return {"narrowcast": block, "tensor_parallel": {"autotp_size": size}}


def expert_parallel(size, stage=0, block=FP8):
    return {
        "narrowcast": block,
        "expert_parallel": {"enabled": True, "autoep_size": size},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.1,
    }


def saved(model, path):
    if RANK == 0:
        model.save_pretrained(path)
    dist.barrier()
    return path


def injected(model, config):
    model = copy.deepcopy(model).to(DEVICE)
    narrowcast.inject(model, config)
    return model


def expert_bytes(model):
    return sum(p.nbytes for name, p in model.named_parameters() if ".experts." in name and "_codes" in name)


@torch.no_grad()
def assert_same_logits(given, expected, tokens=TOKENS, tolerance=ROUNDING):
    assert_close_rows(*(model(input_ids=tokens).logits for model in (given, expected)), tolerance)


def assert_close_rows(given, expected, tolerance=ROUNDING):
    errors = (given.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    error = errors.max() if errors.is_cpu else errors.median()  # in 16 bits, a router may flip
    assert error < tolerance, errors
