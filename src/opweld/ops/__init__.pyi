# Written by tools/generate_operator_files.py.

import os
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from opweld.ops.executor import Executor as Executor

_T = TypeVar("_T")
_Ints: TypeAlias = int | Sequence[int]
_Math: TypeAlias = Literal["keep_dtype", "allow_fp32_down_precision", 0, 1]

def use_pack(path: str | os.PathLike[str]) -> None:
    """Take kernels from a folder that `opweld kernels build` wrote. It is only read."""

class _LikeMv:
    def __call__(
        self, a: _T, x: Any, *, out: _T | None = None, math: _Math = "keep_dtype"
    ) -> _T: ...
    def plan(
        self, a: _T, x: Any, *, out: _T | None = None, math: _Math = "keep_dtype"
    ) -> Executor[_T]: ...

class _LikeCdist:
    def __call__(self, x1: _T, x2: Any, p: float = 2.0, *, out: _T | None = None) -> _T: ...
    def plan(self, x1: _T, x2: Any, p: float = 2.0, *, out: _T | None = None) -> Executor[_T]: ...

class _LikeCdistBackward:
    def __call__(
        self, grad: _T, x1: Any, x2: Any, p: float, dist: Any, *, out: _T | None = None
    ) -> _T: ...
    def plan(
        self, grad: _T, x1: Any, x2: Any, p: float, dist: Any, *, out: _T | None = None
    ) -> Executor[_T]: ...

class _LikeBiasAddGrad:
    def __call__(self, grad: _T, data_format: str = "NHWC", *, out: _T | None = None) -> _T: ...
    def plan(
        self, grad: _T, data_format: str = "NHWC", *, out: _T | None = None
    ) -> Executor[_T]: ...

class _LikeMatmul:
    def __call__(
        self, a: _T, b: Any, *, out: _T | None = None, math: _Math = "keep_dtype"
    ) -> _T: ...
    def plan(
        self, a: _T, b: Any, *, out: _T | None = None, math: _Math = "keep_dtype"
    ) -> Executor[_T]: ...

class _LikeLinear:
    def __call__(
        self, x: _T, w: Any, b: Any, *, out: _T | None = None, math: _Math = "keep_dtype"
    ) -> _T: ...
    def plan(
        self, x: _T, w: Any, b: Any, *, out: _T | None = None, math: _Math = "keep_dtype"
    ) -> Executor[_T]: ...

class _LikeConv:
    def __call__(
        self,
        x: _T,
        w: Any,
        *,
        strides: _Ints = 1,
        dilations: _Ints = 1,
        before: _Ints = 0,
        after: _Ints = 0,
        groups: int = 1,
        out: _T | None = None,
        math: _Math = "keep_dtype",
    ) -> _T: ...
    def plan(
        self,
        x: _T,
        w: Any,
        *,
        strides: _Ints = 1,
        dilations: _Ints = 1,
        before: _Ints = 0,
        after: _Ints = 0,
        groups: int = 1,
        out: _T | None = None,
        math: _Math = "keep_dtype",
    ) -> Executor[_T]: ...

class _LikeMaxPool:
    def __call__(
        self,
        x: _T,
        *,
        window: _Ints,
        strides: _Ints = 1,
        dilations: _Ints = 1,
        before: _Ints = 0,
        after: _Ints = 0,
        out: _T | None = None,
    ) -> _T: ...
    def plan(
        self,
        x: _T,
        *,
        window: _Ints,
        strides: _Ints = 1,
        dilations: _Ints = 1,
        before: _Ints = 0,
        after: _Ints = 0,
        out: _T | None = None,
    ) -> Executor[_T]: ...

class _LikeSoftmax:
    def __call__(self, x: _T, *, axes: _Ints = -1, out: _T | None = None) -> _T: ...
    def plan(self, x: _T, *, axes: _Ints = -1, out: _T | None = None) -> Executor[_T]: ...

class _LikeLayerNorm:
    def __call__(
        self,
        x: _T,
        gain: Any = None,
        bias: Any = None,
        *,
        axes: _Ints = -1,
        eps: float = 1e-05,
        out: _T | None = None,
    ) -> _T: ...
    def plan(
        self,
        x: _T,
        gain: Any = None,
        bias: Any = None,
        *,
        axes: _Ints = -1,
        eps: float = 1e-05,
        out: _T | None = None,
    ) -> Executor[_T]: ...

class _LikeRmsNorm:
    def __call__(
        self,
        x: _T,
        gain: Any = None,
        *,
        axes: _Ints = -1,
        eps: float = 1e-05,
        out: _T | None = None,
    ) -> _T: ...
    def plan(
        self,
        x: _T,
        gain: Any = None,
        *,
        axes: _Ints = -1,
        eps: float = 1e-05,
        out: _T | None = None,
    ) -> Executor[_T]: ...

class _LikeBatchNorm:
    def __call__(
        self,
        x: _T,
        gain: Any,
        bias: Any,
        average: Any,
        variance: Any,
        *,
        eps: float = 1e-05,
        out: _T | None = None,
    ) -> _T: ...
    def plan(
        self,
        x: _T,
        gain: Any,
        bias: Any,
        average: Any,
        variance: Any,
        *,
        eps: float = 1e-05,
        out: _T | None = None,
    ) -> Executor[_T]: ...

class _LikeBiasAdd:
    def __call__(self, x: _T, bias: Any, *, out: _T | None = None) -> _T: ...
    def plan(self, x: _T, bias: Any, *, out: _T | None = None) -> Executor[_T]: ...

class _LikeAttention:
    def __call__(
        self,
        q: _T,
        k: Any,
        v: Any,
        mask: Any = None,
        *,
        scale: float | None = None,
        out: _T | None = None,
    ) -> _T: ...
    def plan(
        self,
        q: _T,
        k: Any,
        v: Any,
        mask: Any = None,
        *,
        scale: float | None = None,
        out: _T | None = None,
    ) -> Executor[_T]: ...

class _LikeReduceSum:
    def __call__(self, x: _T, *, axes: _Ints | None = None, out: _T | None = None) -> _T: ...
    def plan(self, x: _T, *, axes: _Ints | None = None, out: _T | None = None) -> Executor[_T]: ...

class _LikeAbsolute:
    def __call__(self, x: _T, *, out: _T | None = None) -> _T: ...
    def plan(self, x: _T, *, out: _T | None = None) -> Executor[_T]: ...

class _LikeAdd:
    def __call__(self, a: _T, b: Any, *, out: _T | None = None) -> _T: ...
    def plan(self, a: _T, b: Any, *, out: _T | None = None) -> Executor[_T]: ...

class _LikeGelu:
    def __call__(self, x: _T, *, approximate: bool = False, out: _T | None = None) -> _T: ...
    def plan(self, x: _T, *, approximate: bool = False, out: _T | None = None) -> Executor[_T]: ...

class _LikeHardSigmoid:
    def __call__(
        self,
        x: _T,
        *,
        slope: float = 0.16666666666666666,
        offset: float = 0.5,
        out: _T | None = None,
    ) -> _T: ...
    def plan(
        self,
        x: _T,
        *,
        slope: float = 0.16666666666666666,
        offset: float = 0.5,
        out: _T | None = None,
    ) -> Executor[_T]: ...

class _LikePrelu:
    def __call__(self, x: _T, slope: Any, *, out: _T | None = None) -> _T: ...
    def plan(self, x: _T, slope: Any, *, out: _T | None = None) -> Executor[_T]: ...

class _LikeWhere:
    def __call__(self, condition: _T, a: Any, b: Any, *, out: _T | None = None) -> _T: ...
    def plan(self, condition: _T, a: Any, b: Any, *, out: _T | None = None) -> Executor[_T]: ...

mv: _LikeMv
"""An n×m matrix times a vector of length m."""
cdist: _LikeCdist
"""The p-norm distance from each row of [..., r1, c] to each row of [..., r2, c]."""
cdist_backward: _LikeCdistBackward
"""The gradient of `cdist` for `x1`, in the broadcast shape."""
bias_add_grad: _LikeBiasAddGrad
"""The sum over every axis but the channels: the last for NHWC, and axis 1 for NCHW."""
matmul: _LikeMatmul
"""[..., m, k] times [..., k, n]."""
linear: _LikeLinear
"""`x @ w + b`, for a matrix `w` of [inputs, outputs]."""
conv: _LikeConv
"""Convolution of [batch, channels, *space] with [outputs, channels / groups, *window]."""
conv_transpose: _LikeConv
"""The adjoint of `conv`, with filters of [channels, outputs / groups, *window]."""
max_pool: _LikeMaxPool
"""The largest element under each window."""
average_pool: _LikeMaxPool
"""The mean under each window, less its padding."""
softmax: _LikeSoftmax
"""exp(x), scaled to sum to 1 over `axes`."""
log_softmax: _LikeSoftmax
"""The logarithm of `softmax`."""
layer_norm: _LikeLayerNorm
"""Scales to a mean of 0 and a variance of 1 over `axes`, then applies gain and bias."""
rms_norm: _LikeRmsNorm
"""Scales to a mean square of 1 over `axes`, then by gain."""
batch_norm: _LikeBatchNorm
"""Normalises axis 1 by given statistics."""
bias_add: _LikeBiasAdd
"""Adds one number to each channel, on axis 1."""
attention: _LikeAttention
"""softmax(q @ kᵀ · scale + mask) @ v. The scale is 1/√depth by default."""
reduce_sum: _LikeReduceSum
"""The sum over `axes`, which stay with size 1."""
reduce_prod: _LikeReduceSum
"""The product over `axes`, which stay with size 1."""
reduce_max: _LikeReduceSum
"""The maximum over `axes`, which stay with size 1."""
reduce_min: _LikeReduceSum
"""The minimum over `axes`, which stay with size 1."""
mean: _LikeReduceSum
"""The mean over `axes`, which stay with size 1."""
absolute: _LikeAbsolute
"""`absolute` of each element, with broadcasting."""
add: _LikeAdd
"""`add` of each element, with broadcasting."""
ceil: _LikeAbsolute
"""`ceil` of each element, with broadcasting."""
cos: _LikeAbsolute
"""`cos` of each element, with broadcasting."""
div: _LikeAdd
"""`div` of each element, with broadcasting."""
equal: _LikeAdd
"""`equal` of each element, with broadcasting."""
erf: _LikeAbsolute
"""`erf` of each element, with broadcasting."""
exp: _LikeAbsolute
"""`exp` of each element, with broadcasting."""
floor: _LikeAbsolute
"""`floor` of each element, with broadcasting."""
gelu: _LikeGelu
"""`gelu` of each element, with broadcasting."""
hard_sigmoid: _LikeHardSigmoid
"""`hard_sigmoid` of each element, with broadcasting."""
hard_swish: _LikeAbsolute
"""`hard_swish` of each element, with broadcasting."""
less: _LikeAdd
"""`less` of each element, with broadcasting."""
less_equal: _LikeAdd
"""`less_equal` of each element, with broadcasting."""
log: _LikeAbsolute
"""`log` of each element, with broadcasting."""
logical_and: _LikeAdd
"""`logical_and` of each element, with broadcasting."""
logical_not: _LikeAbsolute
"""`logical_not` of each element, with broadcasting."""
logical_or: _LikeAdd
"""`logical_or` of each element, with broadcasting."""
maximum: _LikeAdd
"""`maximum` of each element, with broadcasting."""
minimum: _LikeAdd
"""`minimum` of each element, with broadcasting."""
mul: _LikeAdd
"""`mul` of each element, with broadcasting."""
neg: _LikeAbsolute
"""`neg` of each element, with broadcasting."""
power: _LikeAdd
"""`power` of each element, with broadcasting."""
prelu: _LikePrelu
"""`prelu` of each element, with broadcasting."""
relu: _LikeAbsolute
"""`relu` of each element, with broadcasting."""
sigmoid: _LikeAbsolute
"""`sigmoid` of each element, with broadcasting."""
silu: _LikeAbsolute
"""`silu` of each element, with broadcasting."""
sin: _LikeAbsolute
"""`sin` of each element, with broadcasting."""
sqrt: _LikeAbsolute
"""`sqrt` of each element, with broadcasting."""
sub: _LikeAdd
"""`sub` of each element, with broadcasting."""
tanh: _LikeAbsolute
"""`tanh` of each element, with broadcasting."""
where: _LikeWhere
"""`where` of each element, with broadcasting."""
