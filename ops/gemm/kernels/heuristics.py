"""Every choice of tile. Each tiling is the struct of the same name in its kernel's folder of csrc/gemm.

Group sizes are on the device, so a tiling is chosen for an even routing. Any routing is computed correctly.
"""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from ...quant import Grouping, ceil_div
from ...runtime import multiprocessors
from ..plan import Problem

MMA_TILE_N = 32  # if tile_m is at most 16
CONSUMER_N = 64  # of a consumer warpgroup
STEP_K = 128  # of a pipeline stage on Hopper


class MmaTiling(NamedTuple):
    tile_m: int
    warps: int


class WgmmaTiling(NamedTuple):
    tile_m: int
    consumers: int
    max_splits: int
    blocks: int


class Fp8Tiling(NamedTuple):
    tile_m: int
    consumers: int
    cluster_size: int
    blocks: int
    max_splits: int = 1
    is_wide: bool = False
    splits_steps: bool = False


class MixedInputSpeed(NamedTuple):
    """The mixed-input kernel's, for one way of converting the weights. Fitted on an H100."""

    converting: float  # the microseconds of a consumer's step, but for multiplying
    saved: float  # roughly the share of the weight-only kernel's time, on a large weight
    max_unquantized_m: int  # of the largest Linear, up to which the weight-only kernel is faster
    max_group_m: int | None  # beyond which it is faster to convert each weight once, into memory


def mixed_input_speed(problem: Problem) -> MixedInputSpeed:
    group = Grouping.of(problem.shape, problem.group_size).group_columns
    if group == problem.shape[-1] and problem.format != "int4":  # exact, by shifts
        return MixedInputSpeed(0.2, 0.47, 80, None)
    if problem.format in ("fp4_e2m1", "nvfp4"):  # by a table of 8 values
        return MixedInputSpeed(0.23, 0.47, 80, 3584)
    if problem.format == "int4" and group >= STEP_K:  # by a table of 16, which four lanes share
        return MixedInputSpeed(0.3, 0.42, 112, 1792)
    return MixedInputSpeed(0.37, 0.4, 160, 1280)


def mma_tiling(problem: Problem, m: int) -> MmaTiling:
    groups, sms = problem.groups, multiprocessors(problem.device)
    tile_m = next((size for size in (8, 16, 32) if _likely_group_m(m, groups) <= size), 64)
    blocks = min(groups, m) * ceil_div(problem.shape[-2], MMA_TILE_N)
    # Small blocks hide each other's waits, if an SM gets several. Large ones read longer pieces of a row,
    # which pays in FP8, where there is least to dequantize per byte.
    streams = problem.bits == 8 and groups == 1 and blocks >= 4 * sms
    return MmaTiling(tile_m, 8 if tile_m > 8 or blocks <= sms or streams else 4)


def wgmma_tiling(problem: Problem, m: int, starts_early: bool = False) -> WgmmaTiling:
    """`starts_early` is for a dense GEMM, which then needs small tiles."""
    n, steps, sms = problem.shape[-2], ceil_div(problem.shape[-1], STEP_K), multiprocessors(problem.device)
    if problem.groups > 1:  # the kernel counts the tiles, and splits the tail
        is_sparse = m <= 4 * problem.groups  # so that even a popular expert fits a small tile
        widest = 32 if is_sparse else 64 if _likely_group_m(m, problem.groups) <= 64 else 128
        # Over several waves, a fourth consumer of FP8 puts so much in flight that some SMs starve the others.
        streams = is_sparse and problem.bits == 8 and min(m, problem.groups) * n > 8 * CONSUMER_N * sms
        tile_m, consumers = min(ceil_div(m, 16) * 16, widest), min(ceil_div(n, CONSUMER_N), 4 - streams)
        return WgmmaTiling(tile_m, consumers, min(max(steps // 4, 1), 8), sms)
    tile_ms = (32, 64) if starts_early else (32, 64, 128)
    even_tile_ms = sorted({ceil_div(m, 16 * ceil_div(m, limit)) * 16 for limit in tile_ms})
    choices = itertools.product(even_tile_ms, (1, 2, 3, 4), (1, 2, 4, 8))
    tilings = [WgmmaTiling(*choice, sms) for choice in choices if choice[-1] <= steps]
    return min(tilings, key=lambda tiling: _wgmma_cost(tiling, m, n, steps, problem.bits, starts_early))


def fp8_tiling(problem: Problem, m: int) -> Fp8Tiling:
    # A large tile costs a small group nothing. But if large tiles leave SMs idle, the smallest that make one
    # wave spread the work, and their deeper pipeline keeps more bytes in flight.
    of_linear = [(128, 1)] if problem.groups == 1 else []  # which reads less shared memory than (64, 2)
    for tile_m, consumers in ((64, 1), *of_linear, (64, 2), (128, 2)):
        # For a few rows, however many waves they make, the smallest tiles end most evenly.
        if m <= 16 or _waves(problem, m, tile_m, consumers * CONSUMER_N) == 1:
            return _with_grid(problem, m, tile_m, consumers, consumers * CONSUMER_N, may_pair=False)
    # Narrower tiles can fill a dense GEMM's last wave. A tile costs as much as 64 more tokens would.
    costs = {
        tile_m: _waves(problem, m, tile_m, 2 * CONSUMER_N) * (m / ceil_div(m, tile_m) + 64)
        for tile_m in ((256, 224, 192, 160) if problem.groups == 1 else (256,))
    }
    return _with_grid(problem, m, min(costs, key=costs.__getitem__), 2, 2 * CONSUMER_N)


def mixed_input_tiling(problem: Problem, m: int) -> Fp8Tiling:
    if problem.groups == 1:
        return min(_dense_mixed_input_tilings(problem, m), key=lambda t: _mixed_input_cost(t, problem, m))
    tiling = fp8_tiling(problem, m)
    if tiling.tile_m > 128 and _likely_group_m(m, problem.groups) <= 128:  # for the deeper pipeline
        return _with_grid(problem, m, 128, 2, 2 * CONSUMER_N)
    return tiling


def promoting_tiling(problem: Problem, m: int) -> Fp8Tiling:
    """The tiling of `fp8_promoting`.

    A consumer takes 64 of M. Three keep the tensor cores busier than two, and so do two on a wide tile, if
    there are rows and tiles enough.
    """
    rows = m / min(problem.groups, m)
    spread = math.sqrt(rows) if problem.groups > 1 else 0  # of a group's size, under random routing
    waves = partial(_waves, problem, m, spread=spread)
    costs = {consumers: waves(64 * consumers, 128) * (consumers + 1.5) for consumers in (2, 3)}
    consumers = min(costs, key=costs.__getitem__)
    if rows > 192 and waves(128, 256) * 5.7 < costs[consumers]:
        return _with_grid(problem, m, 128, 2, 256, may_pair=False)._replace(is_wide=True)
    return _with_grid(problem, m, 64 * consumers, consumers, 128)


def ragged_tiling(problem: Problem, m: int) -> Fp8Tiling:
    return _with_grid(problem, m, 128, 2, 2 * CONSUMER_N)


def _waves(problem: Problem, m: int, tile_m: int, tile_n: int, spread: float = 0) -> int:
    """Half the groups have `spread` rows more than their share, and half as many fewer."""
    busy_groups = min(problem.groups, m)
    m_tiles = sum(max(math.ceil((m / busy_groups + more) / tile_m), 1) for more in (-spread, spread)) / 2
    tiles = busy_groups * m_tiles * ceil_div(problem.shape[-2], tile_n)
    return math.ceil(tiles / multiprocessors(problem.device))


def _with_grid(
    problem: Problem, m: int, tile_m: int, consumers: int, tile_n: int, may_pair: bool = True
) -> Fp8Tiling:
    (n, k), busy_groups, sms = problem.shape[-2:], min(problem.groups, m), multiprocessors(problem.device)
    # Multicast relieves L2 when tiles are full. It also ties two blocks together, which slows short tiles.
    cluster_size = 2 if may_pair and m > 384 * busy_groups and k > 2048 and n > tile_n else 1
    max_tiles = (m // tile_m + busy_groups) * ceil_div(n, cluster_size * tile_n)
    return Fp8Tiling(tile_m, consumers, cluster_size, min(max_tiles, sms // cluster_size) * cluster_size)


def _likely_group_m(m: int, groups: int) -> int:
    """The rows that most groups stay within."""
    return min(m, ceil_div(3 * m, 2 * groups) + 4)


def _dense_mixed_input_tilings(problem: Problem, m: int) -> Iterator[Fp8Tiling]:
    sms, can_split = multiprocessors(problem.device), len(problem.shape) == 2 and not problem.gated
    for tile_m, consumers in itertools.product((64, 128, 192, 256), (1, 2)):
        is_largest = (tile_m, consumers) == (256, 2)
        whole = _with_grid(problem, m, tile_m, consumers, consumers * CONSUMER_N, is_largest and m > 768)
        yield whole
        for splits in (2, 3, 4) if can_split else ():
            yield whole._replace(blocks=sms - sms % whole.cluster_size, max_splits=splits)
        if can_split and consumers == 1 and _waves(problem, m, tile_m, CONSUMER_N) == 1:
            yield whole._replace(consumers=2, splits_steps=True)


def _mixed_input_cost(tiling: Fp8Tiling, problem: Problem, m: int) -> float:
    """Roughly a dense GEMM's microseconds, less what all tilings pay. Fitted on an H100."""
    (tile_m, consumers, cluster_size, blocks, max_splits, *_), (n, k) = tiling, problem.shape[-2:]
    converting, width = mixed_input_speed(problem).converting, consumers  # in 64s of N
    if tiling.splits_steps:
        converting, width = 0.14 + 0.4 * converting, 1
    m_tiles, steps, clusters = ceil_div(m, tile_m), ceil_div(k, STEP_K), blocks // cluster_size
    waves, tail_tiles = divmod(m_tiles * ceil_div(n, cluster_size * width * CONSUMER_N), clusters)
    splits = min(clusters // tail_tiles, max_splits, steps) if tail_tiles else 1
    multiple = 64 if max_splits > 1 or tiling.splits_steps else 32
    tokens = ceil_div(m, multiple * m_tiles) * multiple
    # Twice the width adds only half, since one consumer converts while the other multiplies.
    step = (converting + 0.0005 * tokens) * (width + 1) / 2
    storing = 0.003 * width * tokens * (waves + bool(tail_tiles))
    reducing = (4.3 + 0.005 * width * tokens) * (splits - 1) / splits
    return step * (waves * steps + (ceil_div(steps, splits) if tail_tiles else 0)) + storing + reducing


def _wgmma_cost(tiling: WgmmaTiling, m: int, n: int, steps: int, bits: int, starts_early: bool) -> float:
    """Roughly a dense GEMM's microseconds, less what all tilings pay. Fitted to rank them on an H100."""
    tile_m, consumers, max_splits, blocks = tiling
    waves, tail_tiles = divmod(ceil_div(m, tile_m) * ceil_div(n, consumers * CONSUMER_N), blocks)
    splits = min(blocks // tail_tiles, max_splits) if tail_tiles else 1
    step = 0.13 + 0.085 * consumers + tile_m * (0.0008 + 0.0015 * consumers)
    multiplying = step * (waves * steps + (ceil_div(steps, splits) if tail_tiles else 0))
    if splits == 1:
        reducing = 0.0
    elif splits == 2 and waves == 0:  # inside a cluster
        reducing = 0.7 + 0.0023 * consumers * tile_m
    else:
        reducing = 0.3 + 0.2 * splits + 0.013 * consumers * tile_m
    reading = n * steps * STEP_K * bits / 8 / 3.1e6
    first_stage = 0 if starts_early else 0.05 * bits * consumers
    overlapped: float = (multiplying**6 + reading**6) ** (1 / 6)  # the longer of the two, and a little more
    return first_stage + overlapped + reducing
