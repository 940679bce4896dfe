"""Each rule fires where it holds and nowhere else, and values stay as they were."""

import math

import numpy as np
import pytest

from opweld import opset
from opweld.dtypes import f16, f32, i64
from opweld.opset.interpreter import interpret
from opweld.passes import normalise, recognise
from opweld.passes.pipeline import PORTABLE, run_passes
from opweld.runtime.program import Executor
from tests.harness import Compiled, assert_all_close, module_of, operations, random_array

SAME = {"strides": (1, 1), "dilations": (1, 1), "before": (1, 1), "after": (1, 1)}


def weight(*shape, low=-1):
    return opset.literal(np.random.default_rng(sum(shape)).uniform(low, 1, shape), f32)


def optimised(function, *types):
    """The operations left by the portable passes, which must not change the values."""
    before, after = module_of(function, *types), module_of(function, *types)
    run_passes(after, PORTABLE)
    random = np.random.default_rng(0)
    feeds = {
        x.name: random_array(x.dtype, [s if isinstance(s, int) else 5 for s in x.shape], random)
        for x in before.inputs
    }
    assert_all_close(interpret(after, feeds).values(), interpret(before, feeds).values())
    return operations(after)


def layer_norm(x, other_axes=(1,), exponent=2):
    centred = x - opset.mean(x, axes=(1,))
    variance = opset.mean(opset.power(centred, exponent), axes=other_axes)
    return weight(8) + weight(1, 8) * (centred / opset.sqrt(1e-3 + variance))


def gelu(x, inner=None, half=0.5):
    return (1 + opset.erf((inner or x) / math.sqrt(2))) * x * half


def tanh_gelu(x, cubic=0.044715):
    return 0.5 * x * (1 + opset.tanh((x + cubic * opset.power(x, 3)) * 0.7978845608))


def attention(x, axis=-1, mask=(1,), scale=(), factor=1):
    scores = (x * factor) @ opset.swap_last(opset.tanh(x)) * weight(*scale) + weight(*mask)
    return opset.softmax(scores, axes=(axis,)) @ x


def conv_then_norm(x, groups=1, shift=(6, 1, 1)):
    y = opset.conv(x, weight(6, 6 // groups, 3, 3), groups=groups, **SAME)
    y = y + weight(*shift) if shift else y
    return opset.batch_norm(y, weight(6), weight(6) * 2, -weight(6), weight(6, low=0.1), eps=1e-3)


def reshapes(x, middle=lambda y: y):
    return opset.reshape(middle(opset.reshape(x, shape=(40,))), shape=(4, 10))


def transposes(x, middle=lambda y: y):
    return opset.transpose(middle(opset.transpose(x, perm=(1, 2, 0))), perm=(0, 2, 1))


def take(index):
    return lambda x: opset.gather(x, opset.literal(index, i64), axis=0)


def rows(start, step=1):
    return lambda x: opset.narrow(x, axis=0, start=start, count=5, step=step)


ROWS, CUBE, IMAGE = "f32[n,8]", "f32[5,5,5]", "f32[1,6,4,4]"

# rule: (input type, an operation, its count if the rule fires and if not, where it does, where not)
CASES = {
    "same_type_same_value": (ROWS, "mul", (0, 1), [lambda x: x * 1], [lambda x: x * 1.0000001, lambda x: x * opset.literal([[[1]]], f32)]),
    "whole_slice": (CUBE, "narrow", (0, 1), [rows(0)], [rows(4, -1)]),
    "merge_reshapes": ("f32[5,8]", "reshape", (1, 2), [reshapes], [lambda x: reshapes(x, lambda y: opset.softmax(y, axes=(0,)))]),
    "merge_transposes": (CUBE, "transpose", (1, 2), [transposes], [lambda x: transposes(x, lambda y: y + weight(5))]),
    "idle_transpose": (CUBE, "transpose", (0, 1), [lambda x: opset.transpose(x, perm=(0, 1, 2))], [opset.swap_last]),
    "gather_one": (ROWS, "gather", (0, 1), [take(-2), take([3])], [take([0, 1]), take([[1]])]),
    "square": (ROWS, "pow", (0, 1), [lambda x: opset.power(x, 2)], [lambda x: opset.power(x, 2.0000002)]),
    "cube": (ROWS, "pow", (0, 1), [lambda x: opset.power(x, 3)], [lambda x: opset.power(3, x)]),
    "divide_by_constant": (ROWS, "div", (0, 1), [lambda x: x / 3], [lambda x: 3 / x, lambda x: x / 0, lambda x: opset.cast(x, to=i64) / 3, lambda x: opset.cast(x, to=f16) / 3]),
    "find_layer_norm": (ROWS, "layer_norm", (1, 0), [layer_norm], [lambda x: layer_norm(x, other_axes=(0,)), lambda x: layer_norm(x, exponent=4)]),
    "find_gelu": (ROWS, "gelu", (1, 0), [gelu], [lambda x: gelu(x, half=0.51), lambda x: gelu(x, inner=-x)]),
    "find_tanh_gelu": (ROWS, "gelu", (1, 0), [tanh_gelu], [lambda x: tanh_gelu(x, cubic=0.0447)]),
    "find_attention": (CUBE, "attention", (1, 0), [attention, lambda x: attention(x, mask=(5, 1, 5))], [lambda x: attention(x, axis=1), lambda x: attention(x, mask=(2, 1, 1, 1)), lambda x: attention(x, scale=(5,))]),
    "fold_attention_scale": (CUBE, "mul", (0, 1), [lambda x: attention(x, factor=0.3)], [lambda x: attention(x, factor=weight(5))]),
    "fold_batch_norm": (IMAGE, "batch_norm", (0, 1), [conv_then_norm, lambda x: conv_then_norm(x, groups=3, shift=None)], [lambda x: conv_then_norm(x, shift=(4,))]),
}  # fmt: skip


@pytest.mark.parametrize("name", [rule.name for rule in normalise.RULES + recognise.RULES])
def test_rule(name):
    type, operation, counts, *groups = CASES[name]
    for count, functions in zip(counts, groups, strict=True):
        assert [optimised(f, type)[operation] for f in functions] == [count] * len(functions)


def test_an_inner_value_used_elsewhere_blocks_a_match():
    def network(x):
        curve = opset.erf(x * math.sqrt(0.5))
        return x * 0.5 * (curve + 1), curve

    assert optimised(network, ROWS)["gelu"] == 0


def test_rules_fire_inside_regions():
    def network(x, flag):
        return opset.branch(flag, lambda: [gelu(x)], lambda: [layer_norm(x)])

    assert optimised(network, ROWS, "bool[]") == {"if": 1, "gelu": 1, "layer_norm": 1}


def test_common_and_dead_operations_go():
    def network(x):
        opset.exp(x)
        return opset.tanh(x + 2) * opset.tanh(x + 2), x * 0.0, x * -0.0

    assert optimised(network, ROWS) == {"add": 1, "tanh": 1, "mul": 3}


def test_twin_data_dependent_sizes_become_one():
    left = optimised(lambda x: opset.nonzero(x) + opset.nonzero(x), ROWS)
    assert (left["read_size"], left["true_indices"]) == (1, 1)


def test_a_branch_that_shapes_decide_is_inlined_and_its_sizes_are_known():
    def network(x):
        size = opset.gather(opset.tensor_of(x.shape), opset.literal(0, i64), axis=0)
        (y,) = opset.branch(opset.less(size, 0), lambda: [x], lambda: [opset.concat(x, x, axis=0)])
        return opset.exp(y)

    module = module_of(network, ROWS)
    run_passes(module, PORTABLE)
    assert str(module.outputs[0].type) == "f32[2*n,8]"
    assert optimised(network, ROWS) == {"concat": 1, "exp": 1}


def test_bias_activation_and_residual_go_to_the_epilogue_and_not_to_the_norm():
    def network(x):
        return layer_norm(opset.relu(x @ weight(8, 8) + weight(8)) + x)

    compiled = Compiled(network, ROWS)
    compiled.check(n=9)
    assert compiled.kernels["packed_matmul + add + max + add"] == 1
    assert compiled.kernels.total() == 2


def test_convolutions_stay_channels_last_with_weights_prepared_once():
    def network(x):
        y = opset.relu(conv_then_norm(x))
        y = opset.max_pool(conv_then_norm(y) + y, window=(3, 3), **SAME)
        return opset.mean(y, axes=(2, 3))

    compiled = Compiled(network, IMAGE)
    compiled.check()
    assert compiled.kernels == {
        "copy": 1,
        "packed_conv + add + max": 1,
        "packed_conv + add + add": 1,
        "max_pool": 1,
        "reduce_sum + mul": 1,
    }


def test_a_chain_of_element_wise_work_and_reductions_is_one_kernel():
    compiled = Compiled(lambda x, y: opset.softmax(x * y + 1, axes=(1,)) * 2, ROWS, "f32[8]")
    compiled.check(n=3)
    assert compiled.kernels.total() == 1


def test_the_workspace_is_shared_by_lifetime():
    def workspace(depth):
        def network(x):
            for _ in range(depth):
                x = x @ weight(8, 8)
            return x

        compiled = Compiled(network, ROWS)
        return Executor(compiled.program, {"x0": np.ones((10_000, 8), np.float32)}).workspace_size

    assert workspace(3) == workspace(30) < 3 * 10_000 * 8 * 4
