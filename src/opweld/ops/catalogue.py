"""The operators: for each, what the operation set does not already say."""

from opweld import opset
from opweld.dtypes import NUMBERS
from opweld.ir import Trait
from opweld.ops import arrangement as a
from opweld.ops.specification import Specification as Spec

_WINDOW = {"strides": 1, "dilations": 1, "before": 0, "after": 0}
_EVERY_AXIS = {"axes": lambda x: tuple(range(len(x)))}
_NORMALISING = {"gain": 1, "axes": -1, "eps": 1e-5}
_MATRICES = a.Batched((2, 2, 2))
_ROWS, _COLLAPSING = a.Rows(collapses=False), a.Rows(collapses=True)

_ELEMENTWISE_DEFAULTS = {"hard_sigmoid": {"slope": 1 / 6, "offset": 0.5}}


def _elementwise(name: str) -> Spec:
    summary = f"`{name}` of each element, with broadcasting."
    return Spec(name, a.Elementwise(), summary, _ELEMENTWISE_DEFAULTS.get(name, {}))


def _is_elementwise(name: str) -> bool:
    found = getattr(opset, name)
    return hasattr(found, "has") and found.has(Trait.ELEMENTWISE) and found is not opset.cast


CATALOGUE = {
    spec.name: spec
    for spec in [
        Spec("mv", a.MatrixAndVector(), "An n×m matrix times a vector of length m.", has_math=True),
        Spec(
            "cdist",
            _MATRICES,
            "The p-norm distance from each row of [..., r1, c] to each row of [..., r2, c].",
            positional=("x1", "x2", "p"),
            non_negative=("p",),
        ),
        Spec(
            "cdist_backward",
            a.DistanceGradient((2, 2, 2, 2, 2)),
            "The gradient of `cdist` for `x1`, in the broadcast shape.",
            positional=("grad", "x1", "x2", "p", "dist"),
            non_negative=("p",),
        ),
        Spec(
            "bias_add_grad",
            a.AllButChannels(),
            "The sum over every axis but the channels: the last for NHWC, and axis 1 for NCHW.",
            positional=("grad", "data_format"),
        ),
        Spec(
            "matmul",
            _MATRICES,
            "[..., m, k] times [..., k, n].",
            lowered_dtypes=NUMBERS,
            has_math=True,
        ),
        Spec(
            "linear",
            a.Batched((1, None, None, 1), count=1),
            "`x @ w + b`, for a matrix `w` of [inputs, outputs].",
            has_math=True,
        ),
        Spec(
            "conv",
            a.Windows(),
            "Convolution of [batch, channels, *space] with [outputs, channels / groups, *window].",
            _WINDOW | {"groups": 1},
            has_math=True,
        ),
        Spec(
            "conv_transpose",
            a.Windows(),
            "The adjoint of `conv`, with filters of [channels, outputs / groups, *window].",
            _WINDOW | {"groups": 1},
            has_math=True,
        ),
        Spec("max_pool", a.Windows(), "The largest element under each window.", _WINDOW),
        Spec("average_pool", a.Windows(), "The mean under each window, less its padding.", _WINDOW),
        Spec("softmax", _ROWS, "exp(x), scaled to sum to 1 over `axes`.", {"axes": -1}),
        Spec("log_softmax", _ROWS, "The logarithm of `softmax`.", {"axes": -1}),
        Spec(
            "layer_norm",
            _ROWS,
            "Scales to a mean of 0 and a variance of 1 over `axes`, then applies gain and bias.",
            _NORMALISING | {"bias": 0},
        ),
        Spec(
            "rms_norm",
            _ROWS,
            "Scales to a mean square of 1 over `axes`, then by gain.",
            _NORMALISING,
        ),
        Spec("batch_norm", a.PerChannel(), "Normalises axis 1 by given statistics.", {"eps": 1e-5}),
        Spec("bias_add", a.PerChannel(), "Adds one number to each channel, on axis 1."),
        Spec(
            "attention",
            a.Batched((2, 2, 2, 2, 2)),
            "softmax(q @ kᵀ · scale + mask) @ v. The scale is 1/√depth by default.",
            {"mask": 0, "scale": lambda q, *_: max((1, *q[-1:])) ** -0.5},
        ),
        *(
            Spec(name, _COLLAPSING, f"The {what} over `axes`, which stay with size 1.", _EVERY_AXIS)
            for name, what in {
                "reduce_sum": "sum",
                "reduce_prod": "product",
                "reduce_max": "maximum",
                "reduce_min": "minimum",
                "mean": "mean",
            }.items()
        ),
        *map(_elementwise, filter(_is_elementwise, opset.__all__)),
    ]
}
