"""The list of operators. Each entry adds an arrangement and defaults to an operation in `opset`."""

from opweld import opset
from opweld.dtypes import NUMBERS
from opweld.ir import Trait
from opweld.ops.arrange import roles
from opweld.ops.arrange.interpreter import Strided
from opweld.ops.specification import Specification as Spec

_WINDOW = {"strides": 1, "dilations": 1, "before": 0, "after": 0}
_EVERY_AXIS = {"axes": lambda x: tuple(range(len(x)))}
_NORMALISING = {"gain": 1, "axes": -1, "eps": 1e-5}
_ELEMENTWISE_DEFAULTS = {"hard_sigmoid": {"slope": 1 / 6, "offset": 0.5}}


def _elementwise(name: str) -> Spec:
    summary = f"`{name}` of each element, with broadcasting."
    return Spec(name, roles.ELEMENTWISE, summary, _ELEMENTWISE_DEFAULTS.get(name, {}))


def _is_elementwise(name: str) -> bool:
    found = getattr(opset, name)
    return hasattr(found, "has") and found.has(Trait.ELEMENTWISE) and found is not opset.cast


def _without_distances(inputs: list[Strided]) -> list[Strided] | None:
    """With no distances, the gradient is zeros in the shape of `x1`, as in PyTorch."""
    grad, x1, *_ = inputs
    if 0 not in (*grad.shape, *x1.shape):
        return None
    pairs = Strided((*x1.shape[:-1], 0), x1.strides)
    return [pairs, x1, Strided((0, x1.shape[-1]), (0, 0)), pairs]


CATALOGUE = {
    spec.name: spec
    for spec in [
        Spec("mv", roles.MATRIX_VECTOR, "An n×m matrix times a vector of length m.", has_math=True),
        Spec(
            "cdist",
            roles.BATCHED_MATRICES,
            "The p-norm distance from each row of [..., r1, c] to each row of [..., r2, c].",
            positional=("x1", "x2", "p"),
            non_negative=("p",),
        ),
        Spec(
            "cdist_backward",
            roles.BATCHED_MATRICES,
            "The gradient of `cdist` for `x1`, in the broadcast shape.",
            positional=("grad", "x1", "x2", "p", "dist"),
            non_negative=("p",),
            replace_inputs=_without_distances,
        ),
        Spec(
            "bias_add_grad",
            roles.TO_CHANNELS,
            "The sum over every axis but the channels: the last for NHWC, and axis 1 for NCHW.",
            positional=("grad", "data_format"),
        ),
        Spec(
            "matmul",
            roles.BATCHED_MATRICES,
            "[..., m, k] times [..., k, n].",
            lowered_dtypes=NUMBERS,
            has_math=True,
        ),
        Spec(
            "linear",
            roles.LINEAR,
            "`x @ w + b`, for a matrix `w` of [inputs, outputs].",
            has_math=True,
        ),
        Spec(
            "conv",
            roles.WINDOWED,
            "Convolution of [batch, channels, *space] with [outputs, channels / groups, *window].",
            _WINDOW | {"groups": 1},
            has_math=True,
        ),
        Spec(
            "conv_transpose",
            roles.WINDOWED,
            "The adjoint of `conv`, with filters of [channels, outputs / groups, *window].",
            _WINDOW | {"groups": 1},
            has_math=True,
        ),
        Spec("max_pool", roles.WINDOWED, "The largest element under each window.", _WINDOW),
        Spec(
            "average_pool", roles.WINDOWED, "The mean under each window, less its padding.", _WINDOW
        ),
        Spec("softmax", roles.ROW_WISE, "exp(x), scaled to sum to 1 over `axes`.", {"axes": -1}),
        Spec("log_softmax", roles.ROW_WISE, "The logarithm of `softmax`.", {"axes": -1}),
        Spec(
            "layer_norm",
            roles.ROW_WISE,
            "Scales to a mean of 0 and a variance of 1 over `axes`, then applies gain and bias.",
            _NORMALISING | {"bias": 0},
        ),
        Spec(
            "rms_norm",
            roles.ROW_WISE,
            "Scales to a mean square of 1 over `axes`, then by gain.",
            _NORMALISING,
        ),
        Spec(
            "batch_norm", roles.PER_CHANNEL, "Normalises axis 1 by given statistics.", {"eps": 1e-5}
        ),
        Spec("bias_add", roles.PER_CHANNEL, "Adds one number to each channel, on axis 1."),
        Spec(
            "attention",
            roles.BATCHED_MATRICES,
            "softmax(q @ kᵀ · scale + mask) @ v. The scale is 1/√depth by default.",
            {"mask": 0, "scale": lambda q, *_: max((1, *q[-1:])) ** -0.5},
        ),
        *(
            Spec(
                name,
                roles.REDUCTION,
                f"The {what} over `axes`, which stay with size 1.",
                _EVERY_AXIS,
            )
            for name, what in {
                "reduce_sum": "sum",
                "reduce_prod": "product",
                "reduce_max": "maximum",
                "reduce_min": "minimum",
                "mean": "mean",
            }.items()
        ),
        *map(_elementwise, filter(_is_elementwise, dir(opset))),
    ]
}
