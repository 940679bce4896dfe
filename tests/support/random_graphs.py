"""Seeded random modules with regions and symbolic sizes, and awkward inputs for them."""

import random

import numpy as np

from opweld import opset
from opweld.dtypes import f32, i64
from opweld.ir import Invalid, check
from opweld.ir.sizes import ceil_div, estimate, least, product
from opweld.opset.few_bits import repeat_blocks
from opweld.opset.indexing import scatter, update_slice
from opweld.opset.loops import scan
from opweld.opset.quantised import BYTES, dequantise
from opweld.opset.transformer import attention_gradients
from opweld.opset.views import chunks, with_size

TYPES = ("f32[n,m]", "f32[m,8]", "f32[2,3,n,m]", "f32[m]", "i64[]", "bool[]")
_LARGEST = 400_000  # elements, at the sizes' hints


def random_sizes(seed):
    choose = random.Random(seed).choice
    return {name: choose([1, 2, 3, 7, 8, 17, 19]) for name in "nm"}


def awkward(x, seed):
    """Noise as it is, as a sparse mask, or with a few outliers or NaNs."""
    if x.dtype.kind != "f":
        return x
    generator = np.random.default_rng([seed, x.size])
    few = generator.random(x.shape) < generator.choice([0.01, 0.05])
    kinds = [x, few, x * few, np.where(few, x * 1e6, x), np.where(few, np.nan, x)]
    return kinds[seed % len(kinds)].astype(x.dtype)


def random_network(seed):
    def network(*inputs):
        *tensors, trips, flag = inputs
        trips = opset.minimum(opset.absolute(trips), 3)
        values = _Generator(seed, trips, flag).grow(tensors, 14 if seed % 20 == 0 else 4, depth=0)
        return [values[-1], random.Random(seed).choice(values)]

    return network


class _Generator:
    def __init__(self, seed, trips, flag):
        self.random, self.trips, self.flag = random.Random(seed), trips, flag
        self.moves = [getattr(self, name) for name in sorted(dir(self)) if name.startswith("make_")]

    def grow(self, values, count, depth):
        values = list(values)
        for _ in range(count):
            x = values[-1] if self.random.random() < 0.6 else self.random.choice(values)
            move = self.random.choice(
                self.moves + [self.branch, self.loop, self.scan] * (2 - depth)
            )
            self.values, self.depth = values, depth
            try:
                result = move(x)
            except (Invalid, IndexError):  # the move does not suit this value
                continue
            if result.rank <= 5 and estimate(product(result.shape)) < _LARGEST:
                values.append(result)
        return values

    def weight(self, *shape):
        static = [size if isinstance(size, int) else 1 for size in shape]
        noise = np.random.default_rng(self.random.getrandbits(32)).uniform(-1, 1, static)
        return opset.literal(noise, f32)

    def axis(self, x):
        return self.random.choice(range(x.rank))

    def partner(self, x):
        """A value that surely broadcasts to `x`."""
        fitting = [
            y
            for y in self.values
            if y.rank <= x.rank
            and all(a in (1, b) for a, b in zip(y.shape[::-1], x.shape[::-1], strict=False))
        ]
        return self.random.choice([*fitting, self.weight(*x.shape[-1:])])

    def make_dequantised(self, x):
        """A product with weights of a few bits, whose scales lie in blocks along either axis."""
        choose, depth = self.random.choice, x.shape[-1]
        check(isinstance(depth, int) and depth > 0, "weights have known sizes")
        dtype, axis, is_transposed = choose(sorted(BYTES, key=str)), choose([0, 1]), choose([0, 1])
        shape, block = (40, depth) if is_transposed else (depth, 40), choose([3, 4, 64])
        blocks = with_size(shape, axis, ceil_div(shape[axis], block))
        numbers, (low, high) = np.random.default_rng(self.random.getrandbits(32)), dtype.limits

        def codes(*shape):
            return opset.literal(numbers.integers(low, high + 1, shape), dtype)

        def spread(parameter):
            return repeat_blocks(parameter, axis=axis, block=block, count=shape[axis])

        zero_point = choose([codes(), spread(codes(*blocks))])
        w = dequantise(codes(*shape), spread(self.weight(*blocks) / (high - low)), zero_point)
        return x @ (opset.swap_last(w) if is_transposed else w)

    def make_unary(self, x):
        functions = [opset.tanh, opset.relu, opset.sigmoid, opset.erf, opset.neg, opset.gelu]
        return self.random.choice(functions)(x)

    def make_spelled_gelu(self, x):
        half, other = (
            self.random.choice([0.5, 0.5, 0.51]),
            self.random.choice([x, x, self.partner(x)]),
        )
        return x * (opset.erf(other / 2**0.5) + 1) * half

    def make_binary(self, x):
        function = self.random.choice([opset.add, opset.sub, opset.maximum, opset.minimum])
        return function(*self.random.sample([x, self.partner(x)], 2))

    def make_product(self, x):
        return x * opset.tanh(self.partner(x))

    def make_quotient(self, x):
        return x / self.random.choice([41, 4, 1, opset.absolute(self.partner(x)) + 1])

    def make_size_scaling(self, x):
        size = self.random.choice(self.random.choice(self.values).shape)
        return x / opset.sqrt(opset.tensor_of(size, f32))

    def make_reduction(self, x):
        axes = tuple({self.axis(x), self.axis(x)})
        y = self.random.choice([opset.mean, opset.reduce_max, opset.reduce_min])(x, axes=axes)
        return self.random.choice([y, opset.squeeze(y, axes), x - y + 1])

    def make_softmax(self, x):
        return opset.softmax(x, axes=(self.axis(x),))

    def make_spelled_layer_norm(self, x):
        axes = (self.axis(x),)
        centred = x - opset.mean(x, axes=axes)
        spread = opset.sqrt(opset.mean(opset.power(centred, 2), axes=axes) + 0.5)
        return self.partner(x) + centred / spread * opset.tanh(self.partner(x))

    def make_transpose(self, x):
        return opset.transpose(x, perm=tuple(self.random.sample(range(x.rank), x.rank)))

    def make_reshape(self, x):
        axis = self.axis(x)
        merged = (*x.shape[:axis], product(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])
        return self.random.choice([opset.reshape(x, shape=merged), opset.unsqueeze(x, [axis])])

    def make_slice(self, x):
        axis, step = self.axis(x), self.random.choice([1, 2, -1, -3])
        size = x.shape[axis]
        start = 0 if step > 0 else size - 1
        return opset.narrow(x, axis=axis, start=start, count=ceil_div(size, abs(step)), step=step)

    def make_broadcast(self, x):
        return opset.broadcast_to(x, shape=(2, *(3 if size == 1 else size for size in x.shape)))

    def make_concat(self, x):
        twin = self.random.choice([y for y in self.values if y.shape == x.shape])
        return opset.concat(x, twin, axis=self.axis(x))

    def make_joined_layers(self, x):
        """Pieces that other operations read too, in one concat or in several, as in DenseNet."""
        axis, pieces = self.axis(x), [x]
        for _ in range(self.random.choice([2, 3])):
            pieces.append(self.make_unary(self.random.choice(pieces)))
            self.values.append(pieces[-1])
            joined = opset.concat(*pieces, axis=axis)
            pieces = self.random.choice([pieces, pieces, [joined]])
            self.values.append(joined)
        return joined

    def make_split(self, x):
        axis = self.axis(x)
        half = x.shape[axis] // 2
        first, second = chunks(x, axis, [x.shape[axis] - half, half])
        self.values.append(first)
        return opset.concat(self.make_unary(second), first, axis=axis)

    def make_update(self, x, depth=2):
        """A slice is replaced by another, by a function of itself, or by its own update."""
        axis, step = self.axis(x), self.random.choice([1, 1, 2, -1])
        size = x.shape[axis]
        count = ceil_div(size, 2)
        start = {1: self.random.choice([0, size - count]), 2: 0, -1: size - 1}[step]
        old = opset.narrow(x, axis=axis, start=start, count=count, step=step)
        options = [
            lambda: self.make_unary(old),
            lambda: opset.narrow(x, axis=axis, start=0, count=count),
            lambda: self.make_scatter(old),
            *[lambda: self.make_update(old, depth - 1)] * depth,
        ]
        new = self.random.choice(options)()
        self.values += self.random.choice([[], [], [old], [new]])
        return update_slice(x, new, axis=axis, start=start, step=step)

    def make_scatter(self, x):
        axis = self.axis(x)
        row = opset.narrow(x, axis=axis, start=0, count=1)
        last = opset.literal(np.full([1] * x.rank, -1), i64)
        row = self.random.choice([row, self.make_unary(row)])
        return scatter(x, last, row, axis=axis, combine=self.random.choice(["replace", "max"]))

    def make_gather(self, x):
        indices = opset.literal(self.random.choice([0, -1, [0], [0, -1, 0], [[-1], [0]]]), i64)
        return opset.gather(x, indices, axis=self.axis(x))

    def make_pad(self, x):
        before, after = (tuple(self.random.choice([0, 0, 1, 2]) for _ in x.shape) for _ in "ba")
        mode = self.random.choice(["constant", "edge", "reflect", "wrap"])
        return opset.pad(x, self.weight(), before=before, after=after, mode=mode)

    def make_selection(self, x):
        """A size that depends on data. The mask is exact, so that every engine picks the same."""
        axis = self.axis(x)
        mask = opset.less_equal(opset.iota(count=x.shape[axis]), self.trips)
        return opset.gather(x, opset.squeeze(opset.nonzero(mask), [0]), axis=axis)

    def make_matmul(self, x):
        depth = x.shape[-1]
        fixed = opset.broadcast_to(self.weight(depth, 5), shape=(depth, 5))
        others = [y for y in self.values if y.rank == 2 and y.shape[0] == depth]
        right = self.random.choice([fixed, opset.swap_last(opset.tanh(x)), *others])
        return opset.tanh(x @ right / 8 + self.weight(1))

    def make_spelled_attention(self, x):
        k = opset.tanh(x)
        scores = k @ opset.swap_last(k) * 0.1
        axis = self.random.choice([-1, -1, -2])
        return opset.softmax(scores + self.partner(scores), axes=(axis,)) @ k

    def window(self, x):
        axes, stride = x.rank - 2, self.random.choice([1, 2])
        ones = (1,) * axes
        return {"strides": (stride,) * axes, "dilations": ones, "before": ones, "after": ones}

    def make_conv(self, x):
        channels = x.shape[1]
        if not isinstance(channels, int):
            raise IndexError
        groups = self.random.choice([1, channels])
        outputs = groups * self.random.choice([1, 3])
        w = self.weight(
            outputs, channels // groups, *(self.random.choice([1, 3]) for _ in x.shape[2:])
        )
        y = opset.conv(x, w / 4, groups=groups, **self.window(x))
        y = self.random.choice([y, y + opset.per_channel(self.weight(outputs), y)])
        statistics = [self.weight(outputs) for _ in range(3)]
        return opset.batch_norm(y, *statistics, self.weight(outputs) + 2, eps=1e-3)

    def make_wide_conv(self, _):
        """With channels enough for Winograd's method."""
        images = [y for y in self.values if y.rank in (3, 4) and isinstance(y.shape[1], int)]
        x = self.random.choice(images)
        ones = (1,) * (x.rank - 2)
        same = {"strides": ones, "dilations": ones, "groups": 1}
        none, taps = (0,) * len(ones), (3,) * len(ones)
        y = opset.conv(x, self.weight(32, x.shape[1], *ones), before=none, after=none, **same)
        w = self.weight(32, 32, *taps)
        w = self.random.choice([w, w, opset.ceil(w), opset.relu(w)]) / 16
        return opset.conv(y, w, before=ones, after=ones, **same)

    def make_joined_convs(self, _):
        """Convolutions and pools read slices of channels, and write parts of a concat or a pad."""
        choose = self.random.choice
        x = choose([y for y in self.values if y.rank in (3, 4) and isinstance(y.shape[1], int)])
        ones = (1,) * (x.rank - 2)

        def layer(y, outputs, taps, groups=1):
            w = self.weight(outputs, y.shape[1] // groups, *(taps for _ in ones))
            same = {"before": (taps // 2,) * len(ones), "after": (taps // 2,) * len(ones)}
            w /= (y.shape[1] // groups * taps ** len(ones)) ** 0.5
            return opset.conv(y, w, strides=ones, dilations=ones, groups=groups, **same)

        def following(y):
            count, window = y.shape[1], self.window(y) | {"strides": ones}
            options = [
                lambda: layer(y, choose([16, 19, 32]), choose([1, 3])),
                lambda: layer(y, count, 3, groups=count),
                lambda: opset.relu(layer(y, count, 3) + y),
                lambda: opset.max_pool(y, window=(3,) * len(ones), **window),
            ]
            return choose(options)()

        widths = [choose([3, 16, 32]), choose([17, 32])]
        pieces = chunks(layer(x, sum(widths), 1), 1, widths)
        for _ in range(choose([1, 2])):
            pieces.append(following(pieces[-1]))
        self.values.append(choose(pieces))
        joined = opset.concat(*pieces[choose([0, 0, 1]) :], axis=1)
        joined = choose([lambda y: y, self.make_pad, self.make_slice])(joined)
        return following(joined)

    def make_many_pieces(self, x):
        axis = self.axis(x)
        row = opset.narrow(x, axis=axis, start=0, count=1)
        options = [x, row, row, self.make_unary(row), self.make_unary(x)]
        return opset.concat(*self.random.choices(options, k=10), axis=axis)

    def make_padded_piece(self, x):
        """The result of a kernel lies in a pad, which lies in a concat."""
        self.values.append(inner := self.make_unary(x))
        padded = self.make_pad(inner)
        return opset.concat(self.make_unary(padded), padded, axis=self.axis(x))

    def make_attention_gradients(self, x):
        if x.rank < 2:
            raise IndexError
        y, mask = opset.tanh(x), opset.literal(0, f32)
        *others, last = attention_gradients.results(y, y, -y, y, mask, scale=0.1)
        self.values += others
        return opset.concat(last, others[0], axis=self.axis(x))

    def make_pool(self, x):
        pool = self.random.choice([opset.max_pool, opset.average_pool])
        return pool(x, window=(3,) * (x.rank - 2), **self.window(x))

    def _variation(self, values, x, depth):
        """Something of the rank of `x`, made inside a region."""
        grown = self.grow([*values, x], 2, depth + 1)
        return [y for y in grown if y.rank == x.rank][-1]

    def branch(self, x):
        values, depth = self.values, self.depth
        condition = self.random.choice([self.flag, self.flag, opset.less(self.weight(), 0)])

        def either():
            return [self._variation(values, x, depth)]

        return opset.branch(condition, either, either)[0]

    def scan(self, x):
        """It stacks an item of each trip, while it updates a carried value in place."""
        values, depth, seed = self.values, self.depth, self.random.getrandbits(32)

        def step(_, y):
            inner = _Generator(seed, self.trips, self.flag)
            item = inner.random.choice([y, opset.tanh(y), inner._variation(values, x, depth)])
            return [inner.make_update(y)], [item]

        count = self.random.choice([2, 3, least(x.shape[self.axis(x)], 3)])
        (last,), (stack,) = scan(count, [x], step)
        values.append(last)
        return self.random.choice([last, stack, stack])

    def loop(self, x):
        values, depth, seed = self.values, self.depth, self.random.getrandbits(32)
        axis = self.axis(x) if x.rank and self.random.random() < 0.4 else None

        def step(trip, y, other):
            inner = _Generator(seed, self.trips, self.flag)  # the same on every trace
            side = inner._variation(values, x, depth)
            mixed = opset.tanh(y + opset.mean(side, axes=tuple(range(side.rank))))
            z = inner.random.choice([mixed, mixed, y])
            z = inner.make_update(z) if z.rank and inner.random.random() < 0.4 else z
            z = z if axis is None else opset.concat(z, x, axis=axis)
            other = inner.random.choice([y, mixed, other, z])
            return [opset.less(trip + 1, self.trips), trip + 1, z, other]

        zero = opset.literal(0, i64)
        return self.random.choice(opset.loop(opset.less(zero, self.trips), [zero, x, x], step)[1:])
