"""A whole layer of experts: sort, project up, gate, project down, combine."""

import torch

from ..gemm import MAX_ROWS, Activation, AnyWeight, GatedActivation, Method, Projection, parse_activation
from ..quant import QuantizedTensor, check_quantized
from ..runtime import FLOAT_DTYPES, INDEX_DTYPES, check_device, check_tensor
from . import experts, fused


def moe(
    x: torch.Tensor,
    gate_up: QuantizedTensor,
    down: QuantizedTensor,
    expert_ids: torch.Tensor,
    routing_weights: torch.Tensor,
    *,
    gate: str | Activation = "silu",
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    scale_inputs: bool = False,
    activations: str = "auto",
    kernel: str = "auto",
    fast_accum: bool = True,
) -> torch.Tensor:
    """Sends each token of `x` [tokens, hidden] through its experts, and sums the results under its weights.

    `gate_up` is [experts, 2 x intermediate, hidden], gate rows first, and `down` is [experts, hidden,
    intermediate]. `expert_ids` and `routing_weights` are [tokens, top_k]; an id past the last expert is
    another rank's, and adds nothing. `gate` is "silu", "gelu", "gelu_tanh", "gpt_oss" (whose gate and up rows
    alternate), or any function from rows of the first product to the inputs of the second, which is slower.
    With `scale_inputs` the weights multiply the experts' inputs and not their outputs, as in Llama 4.
    """
    for name, weight, bias in (("gate_up", gate_up, gate_up_bias), ("down", down, down_bias)):
        check_quantized(name, weight)
        check_device(name, weight.device, gate_up.device)
        if len(weight.shape) != 3 or weight.shape[0] != gate_up.shape[0]:
            raise ValueError(
                f"{name} has shape {list(weight.shape)}, but must be [{gate_up.shape[0]} experts, out, in]"
            )
        if bias is not None:
            check_tensor(f"{name}_bias", bias, FLOAT_DTYPES, weight.device)
            if bias.shape != weight.shape[:2]:
                raise ValueError(
                    f"{name}_bias has shape {list(bias.shape)}, but must be {list(weight.shape[:2])}"
                )
    method = Method(activations, kernel, fast_accum)
    halves = Projection(gate_up, gate_up_bias, method), Projection(down, down_bias, method)
    return run_experts(x, *halves, parse_activation(gate), expert_ids, routing_weights, scale_inputs)


def run_experts(
    x: torch.Tensor,
    up: Projection,
    down: Projection,
    gate: Activation,
    expert_ids: torch.Tensor,
    routing_weights: torch.Tensor,
    scale_inputs: bool = False,
) -> torch.Tensor:
    _check_routing(x, expert_ids, routing_weights, up.weight)
    if scale_inputs:
        x = (x[:, None] * routing_weights[..., None]).to(x.dtype).flatten(0, 1)
        routing_weights = torch.ones_like(routing_weights)
    if isinstance(gate, GatedActivation):
        if up.weight.shape[1] != 2 * down.weight.shape[2]:
            raise ValueError(
                f"gate_up has {up.weight.shape[1]} outputs, but must have twice the "
                f"{down.weight.shape[2]} inputs of down"
            )
        if up.can_be_fused and down.can_be_fused:
            return fused.run(x, _cast_bias(up, x), _cast_bias(down, x), gate, expert_ids, routing_weights)

    return experts.run(x, up, down, gate, expert_ids, routing_weights)


def _cast_bias(projection: Projection, x: torch.Tensor) -> Projection:
    bias = projection.bias
    return projection if bias is None else projection._replace(bias=bias.to(x.dtype).contiguous())


def _check_routing(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: AnyWeight) -> None:
    device = up.device
    check_tensor("x", x, FLOAT_DTYPES, device)
    check_tensor("expert_ids", ids, INDEX_DTYPES, device)
    check_tensor("routing_weights", weights, FLOAT_DTYPES, device)
    if ids.ndim != 2 or x.shape != (ids.shape[0], up.shape[2]) or weights.shape != ids.shape:
        raise ValueError(
            f"x must be [tokens, {up.shape[2]}], and expert_ids and routing_weights both [tokens, top_k], "
            f"but they are {list(x.shape)}, {list(ids.shape)} and {list(weights.shape)}"
        )
    if ids.numel() > MAX_ROWS:
        raise ValueError(f"tokens x top_k is more than {MAX_ROWS}; split the tokens")
