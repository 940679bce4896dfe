"""Lets Paddle 3.3 write `.pdmodel` files again, by restoring functions that lost that ability.

Each appends the operator that Paddle 2 did. Paddle still infers its type, saves it and runs it.
"""

import paddle
import paddle.nn.functional as F
from paddle.base.framework import Variable, convert_np_dtype_to_dtype_
from paddle.base.layer_helper import LayerHelper


def append(operator, inputs, result=None, **attributes):
    helper = LayerHelper(operator)
    out = helper.create_variable_for_type_inference(result or inputs[0].dtype)
    slots = inputs if isinstance(inputs, dict) else dict(zip("XY", inputs, strict=False))
    outputs = {"Out": out}
    if operator == "flatten2":
        outputs["XShape"] = helper.create_variable_for_type_inference(out.dtype)
    helper.append_op(type=operator, inputs=slots, outputs=outputs, attrs=attributes)
    return out


def plain(operator, result=None):
    return lambda *inputs, name=None: append(operator, inputs, result)


def reduction(operator):
    def function(x, axis=None, dtype=None, keepdim=False):
        if operator == "reduce_sum" and x.dtype in (paddle.bool, paddle.int32):
            dtype = dtype or "int64"
        x, axes = x.astype(dtype or x.dtype), [axis] if isinstance(axis, int) else axis or []
        return append(operator, [x], dim=axes, keep_dim=keepdim, reduce_all=not axes)

    return function


def extreme(operator):
    def function(x, axis=None, keepdim=False, dtype="int64"):
        attributes = {"axis": axis or 0, "keepdims": keepdim, "flatten": axis is None}
        return append(operator, [x], dtype, dtype=convert_np_dtype_to_dtype_(dtype), **attributes)

    return function


def matmul(x, y, transpose_x=False, transpose_y=False):
    return append("matmul_v2", [x, y], trans_x=transpose_x, trans_y=transpose_y)


def roll(x, shifts, axis=()):
    return append("roll", [x], shifts=shifts if axis else [shifts], axis=list(axis))


UNCHANGED = """abs bmm ceil cos exp floor log logical_and logical_not logical_or logical_xor rsqrt
    sigmoid sign sin sqrt tanh"""
RESTORED = {name: plain(name) for name in UNCHANGED.split()} | {
    "all": reduction("reduce_all"),
    "any": reduction("reduce_any"),
    "argmax": extreme("arg_max"),
    "argmin": extreme("arg_min"),
    "expand_as": lambda x, y: append("expand_as_v2", [x, y], target_shape=list(y.shape)),
    "gelu": lambda x, approximate=False: append("gelu", [x], approximate=approximate),
    "greater_than": plain("greater_than", "bool"),
    "isnan": plain("isnan_v2", "bool"),
    "matmul": matmul,
    "maximum": plain("elementwise_max"),
    "minimum": plain("elementwise_min"),
    "multiply": plain("elementwise_mul"),
    "roll": roll,
    "softplus": lambda x, beta=1, threshold=20: append(
        "softplus", [x], beta=float(beta), threshold=float(threshold)
    ),
    "sum": reduction("reduce_sum"),
    "tril": lambda x, diagonal: append("tril_triu", [x], diagonal=diagonal, lower=True),
    "triu": lambda x, diagonal: append("tril_triu", [x], diagonal=diagonal, lower=False),
}


def either(eager, static):
    def function(*arguments, **options):
        return (eager if paddle.in_dynamic_mode() else static)(*arguments, **options)

    return paddle.jit.not_to_static(function)


for name, static in RESTORED.items():
    for owner in (paddle, F, Variable, paddle.tensor, paddle.nn.layer.transformer.tensor):
        if hasattr(owner, name):
            setattr(owner, name, either(getattr(owner, name), static))

del paddle.Tensor.device  # exporting reads every property, and this one raises without data
