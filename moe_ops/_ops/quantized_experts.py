"""`experts` with two frozen, quantised weights."""

from torch import Tensor

from .._values.operands import Maps
from .adapters import Adapters
from .checks import Checks, surely
from .dtypes import operand_dtype
from .encodings import ENCODINGS, Encodings, check_frozen, stand_in
from .experts import check_named_layer, has_few_tokens
from .layer import Options, Parameters, stepwise
from .library import composite, needs_grad, ops
from .route import checked_route


def checked_stand_ins(check: Checks, x: Tensor, parameters: Parameters, encodings: Encodings) -> Parameters:
    """Checks the weights whose data `parameters` holds, and gives what the checks of a dense layer take."""
    up, down = encodings.weights(parameters.w_up, parameters.w_down)
    check.tensor("x", x, None)
    check_frozen(check, "w_up", up)
    check_frozen(check, "w_down", down)
    return parameters._replace(w_up=stand_in(up), w_down=stand_in(down))


@composite(
    f"quantized_experts(Tensor x, Tensor expert_ids, Tensor probs, Tensor w_up, Tensor w_down, {ENCODINGS},"
    " str activation='swiglu', Tensor? up_bias=None, Tensor? down_bias=None, str? fp8=None, SymInt? capacity=None,"
    " float alpha=1.702, float limit=7.0, Tensor? up_a=None, Tensor? up_b=None, float up_scale=1.0,"
    " Tensor? down_a=None, Tensor? down_b=None, float down_scale=1.0, Tensor? clamp=None) -> Tensor"
)
def quantized_experts(
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    up_format: str,
    w_up_scale: Tensor,
    w_up_global_scale: Tensor | None,
    down_format: str,
    w_down_scale: Tensor,
    w_down_global_scale: Tensor | None,
    activation: str = "swiglu",
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    fp8: str | None = None,
    capacity: int | None = None,
    alpha: float = 1.702,
    limit: float = 7.0,
    up_a: Tensor | None = None,
    up_b: Tensor | None = None,
    up_scale: float = 1.0,
    down_a: Tensor | None = None,
    down_b: Tensor | None = None,
    down_scale: float = 1.0,
    clamp: Tensor | None = None,
) -> Tensor:
    """`w_up` and `w_down` are the weights' data."""
    check = Checks("experts")
    encodings = Encodings(up_format, w_up_scale, w_up_global_scale, down_format, w_down_scale, w_down_global_scale)
    like = checked_stand_ins(check, x, Parameters(w_up, w_down, up_bias, down_bias), encodings)
    curve, given = (activation, alpha, limit, clamp), Adapters(up_a, up_b, up_scale, down_a, down_b, down_scale)
    adapters = check_named_layer(check, x, expert_ids, probs, like, curve=curve, adapters=given, fp8=fp8)

    x, weights = x.to(operand_dtype(x)), (w_up, w_down, up_bias, down_bias)
    save = needs_grad(x, probs, up_bias, down_bias, up_a, up_b, down_a, down_b)
    if fp8 is None and capacity is None and not save and has_few_tokens(expert_ids, w_up, w_down, decodes_to=x.dtype):
        op = ops._quantized_adapted_few_tokens if adapters else ops._quantized_few_tokens
        return op.default(x, expert_ids, probs, *weights, *curve, None, *encodings, *(adapters or ()))
    maps = Maps(*checked_route(check, expert_ids, int(w_up.shape[0]), 1, capacity)[:3])
    if fp8 is not None or any(surely(size == 0) for size in (*w_up.shape, *w_down.shape)):
        options = Options(activation, alpha, limit, fp8, adapters=adapters, clamp=clamp)
        parameters = Parameters(*encodings.weights(w_up, w_down), up_bias, down_bias)
        return stepwise("experts", x, maps, probs, parameters, options)
    op = ops._quantized_adapted_experts if adapters else ops._quantized_experts
    layer = x, *maps, probs, *weights, None, None, *curve, False, save, None, None
    return op.default(*layer, *encodings, *((*adapters, False) if adapters else ()))[0]
