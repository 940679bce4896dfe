"""The signature check, the region check, and whole modules that have been corrupted."""

import random

import pytest

import opweld
from opweld import extend, opset
from opweld.dtypes import boolean, f32, f64
from opweld.ir import Block, Builder, Invalid, Location, Region, Symbol, TensorType, check
from opweld.passes.pipeline import Pass, run_passes
from opweld.rewrite.log import Log
from tests.support.harness import module_of, type_of
from tests.support.random_graphs import TYPES, random_network


@pytest.fixture
def scene():
    """A builder in a block with a condition and two vectors."""
    block = Block(map(type_of, ("bool[]", "f32[2]", "f32[3]")))
    with Builder(block) as builder:
        yield builder, *block.arguments


def filled(builder, body, *types):
    return builder.fill(Block(map(type_of, types)), body)


def test_the_signature_is_checked_at_creation_and_the_regions_only_later(scene):
    builder, c, x, _ = scene
    with pytest.raises(Invalid, match=r"the condition is f32\[2\], not bool\[\]"):
        builder.create(opset.if_, [x], regions=[Region(), Region()])
    with pytest.raises(Invalid, match="takes 1 operands, not 2"):
        builder.create(opset.if_, [c, c])
    with pytest.raises(Invalid, match=r"ends with f32\[2\] where f64\[2\] is expected"):
        builder.create(opset.while_, [c, x], types=[type_of("f64[2]")], regions=[Region()])
    op = builder.create(opset.if_, [c], types=[x.type], regions=[Region(), Region()])
    for region, name in zip(op.regions, ("true", "false"), strict=True):
        with pytest.raises(Invalid, match=f"the {name} region has 0 blocks"):
            op.verify()
        region.append(filled(builder, lambda: x))
    op.verify()


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({}, "needs the attribute axes"),
        ({"axes": (0,), "keep": True}, "has no attribute keep"),
        ({"axes": 0}, "axes must be tuple, not int"),
        ({"axes": (0.5,)}, "axes must be int, not float"),
        ({"axes": (0, -1)}, "an axis is named twice"),
    ],
)
def test_attributes_are_checked(scene, attributes, message):
    _, _, x, _ = scene
    with pytest.raises(Invalid, match=message):
        opset.softmax(x, **attributes)
    assert not x.uses


def test_the_rules_of_if(scene):
    builder, c, x, y = scene

    def verify(types, *regions, defines=()):
        made = [Region([filled(builder, lambda v=v: v) for v in blocks]) for blocks in regions]
        builder.create(opset.if_, [c], types=types, regions=made, defines=defines).verify()

    verify([], [[]], [])
    verify([TensorType(f32, (Symbol("k"),))], [x], [y], defines=[Symbol("k")])
    for arguments, message in [
        (([], [], []), "the true region has 0 blocks"),
        (([], [[], []], []), "the true region has 2 blocks"),
        (([x.type], [x], []), "the false region has 0 blocks"),
        (([x.type], [x], [[x, x]]), "the false region yields 2 values, not 1"),
        (([x.type], [c], [x]), r"the true region yields bool\[\] where f32\[2\]"),
        (([x.type], [x], [y]), r"the false region yields f32\[3\] where f32\[2\]"),
        (([x.type], [x]), "has 1 regions, not two"),
    ]:
        with pytest.raises(Invalid, match=message):
            verify(*arguments)


def test_the_rules_of_while(scene):
    builder, c, x, y = scene
    for body, types, message in [
        (lambda v: [c, v], ["f32[3]"], r"starts with f32\[2\] where f32\[3\]"),
        (lambda: [c], [], "starts with 1 values, not 0"),
        (lambda v: [v, v], ["f32[2]"], "the condition is f32"),
        (lambda v: [], ["f32[2]"], "must yield a condition"),
        (lambda v: [c, y], ["f32[2]"], r"carries f32\[3\] where f32\[2\]"),
    ]:
        regions = [Region([filled(builder, body, *types)])]
        with pytest.raises(Invalid, match=message):
            builder.create(opset.while_, [c, x], types=[x.type], regions=regions).verify()


def test_a_loops_result_varies_only_where_its_argument_does(scene):
    builder, c, x, _ = scene
    regions = [Region([filled(builder, lambda v: [c, v], "f32[2]")])]
    op = builder.create(
        opset.while_, [c, x], types=[type_of("f32[k]")], regions=regions, defines=[Symbol("k")]
    )
    with pytest.raises(Invalid, match="must vary in the same axes"):
        op.verify()


def test_a_users_operation_registers_both_checks(scene):
    builder, _, x, _ = scene

    @extend.structural(
        signature=lambda op: check(len(op.results) == 1, "has one result"),
        regions=lambda op: check(len(op.blocks) == 1, "needs a body"),
    )
    def repeat(x, *, times: int):
        check(times > 0, "must run at least once")

    for attributes, types, message in (
        ({"times": 0}, [x.type], "at least once"),
        ({"times": 2}, [], "one result"),
    ):
        with pytest.raises(Invalid, match=message):
            builder.create(repeat, [x], attributes, types=types)
    op = builder.create(repeat, [x], {"times": 2}, types=[x.type], regions=[Region()])
    with pytest.raises(Invalid, match="repeat: needs a body"):
        op.verify()
    op.regions[0].append(filled(builder, opset.exp, "f32[2]"))
    op.verify()


def test_the_driver_names_the_pass_and_the_path_to_the_fault():
    def network(c, x):
        def step(y):
            return [c, *opset.branch(c, lambda: [y], lambda: [opset.exp(y)])]

        return opset.loop(c, [x], step)

    module = module_of(network, "bool[]", "f32[2]")
    loop, branch, _, exp, *_ = module.walk()
    loop.location, exp.location = Location(("outer",), "m.onnx"), Location(("inner",), "m.onnx")
    branch.result.name = "picked"
    with pytest.raises(opweld.Error) as caught:
        run_passes(
            module, [Pass("careless", lambda *_: exp.set_operand(0, module.inputs[0]))], Log()
        )
    assert str(caught.value).splitlines() == [
        'the pass "careless" broke the module: exp: is not defined for bool',
        "    %0 = exp(%x0: bool[])",
        '    from node "inner" in m.onnx',
        "    in the false region of %picked = if",
        '    in the body of while, from node "outer" in m.onnx',
    ]


# Each breaks an operation of a valid module, or meets an IndexError if that one lacks the part.
def retype_result(op):
    result = op.results[0]
    result.type = TensorType(f32 if result.dtype is f64 else f64, result.shape)


def resize_result(op):
    result = op.results[0]
    result.type = TensorType(result.dtype, (result.shape[0] + 1, *result.shape[1:]))


def use_own_result(op):
    op.set_operand(0, op.results[0])


def move_before_operand(op):
    producer = [x.producer for x in op.operands if x.producer][-1]
    producer.block.insert(op, producer)


def leak_from_region(op):
    inner = [x for each in op.blocks[0] for x in each.results]
    op.block.terminator.set_operand(0, inner[0])


def detach_used(op):
    [op for x in op.results if x.uses][-1].detach()


def drop_terminator(op):
    op.block.terminator.erase()


def early_terminator(op):
    op.block.insert(op.block.terminator.clone({}), op)


def forget_use(op):
    del op.operands[0].uses[op, 0]


def phantom_use(op):
    op.results[0].uses[op.block.terminator, 99] = None


def drop_operand(op):
    op.operands.pop()


def drop_attribute(op):
    del op.attributes[list(op.attributes)[-1]]


def garble_attribute(op):
    op.attributes[list(op.attributes)[-1]] = None


def rename_defined_size(op):
    op.defines = (Symbol.fresh(op.defines[0].name), *op.defines[1:])


def lose_requirement(op):
    lost = op.requirements[0]
    op.requirements = tuple(each for each in op.requirements if each != lost)


def empty_region(op):
    op.regions[-1].blocks.clear()


def add_region(op):
    op.adopt([*op.regions, Region()])


def add_block_argument(op):
    op.blocks[0].arguments += Block([TensorType(boolean, ())]).arguments


CORRUPTIONS = [
    *(retype_result, resize_result, use_own_result, move_before_operand, leak_from_region),
    *(detach_used, drop_terminator, early_terminator, forget_use, phantom_use, drop_operand),
    *(drop_attribute, garble_attribute, rename_defined_size, lose_requirement, empty_region),
    *(add_region, add_block_argument),
]


@pytest.fixture(scope="module")
def valid_modules():
    return [module_of(random_network(seed), *TYPES) for seed in range(0, 3000, 20)]


@pytest.mark.parametrize("corrupt", CORRUPTIONS)
def test_corruptions_are_caught(valid_modules, corrupt):
    caught = 0
    for seed, valid in enumerate(valid_modules):
        module = valid.clone()
        ops = list(module.walk())
        random.Random(seed).shuffle(ops)
        for op in ops:
            try:
                corrupt(op)
            except IndexError:
                continue
            with pytest.raises(Invalid):
                module.verify()
            caught += 1
            break
    assert caught >= 20
