"""A recurrent layer's steps, which are bound by the speed at which the weights can be read.

A chain is one direction of a few samples, and needs nothing from other chains. A team of threads
shares a chain by its hidden units if there are threads to spare, or so that each member's weights
fit its own L2 cache. Steps read them forward and backward by turns: if they do not all fit, the
last that were read still do.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opweld.dsl import values
from opweld.dsl.control import loop, vectors
from opweld.dsl.function import target
from opweld.dsl.memory import Ptr, words
from opweld.dsl.values import Int, Val, clamp, maximum, minimum, where
from opweld.dsl.view import Point, View
from opweld.dtypes import FLOATS, bf16, f16, f32, i64
from opweld.ir import Size
from opweld.ir.sizes import ceil_div, greatest, least, product
from opweld.kernels.core.formats import Format
from opweld.kernels.core.group import Epilogue
from opweld.kernels.core.registry import AGNOSTIC, ANY_DTYPE, Form, Takes, kernel
from opweld.kernels.core.rows import Rows
from opweld.kernels.core.task import common, phase, scratch, share, threads, tunable
from opweld.kernels.few_bits.floats import multiply_streaming
from opweld.kernels.few_bits.planes import PackedPlanes
from opweld.kernels.gemm.matmul import PANELS
from opweld.kernels.gemm.tile import IndirectionBuffer, Panels, multiply, side_by_side
from opweld.kernels.recurrent.cells import next_states
from opweld.kernels.recurrent.lockstep import PART_WORDS, in_lockstep
from opweld.opset.packed_few_bits import few_bit_recurrent
from opweld.opset.recurrent import packed_recurrent

_CHAIN_MICRO_PANELS = 4  # at most
_FEW_SAMPLES = 2  # for which a step waits for its weights, and not for its arithmetic
_MOST_MEMBERS = 16
_LEAST_PART = 1000  # cycles, to be worth the wait for another core
_CELL_CYCLES = 12  # for a vector of one gate
_DENSE = Takes(Format.ND)


class _Weights(NamedTuple):
    """`multiply(rows, h, way, panel, count, sums)` takes some panels of one direction."""

    bytes: Size  # of each direction
    multiply: Callable[[Val, Rows, Val, Val, Val, Rows], None]


class _Layer:
    def __init__(
        self,
        out: Epilogue,
        given: View,
        weights: _Weights,
        bias: View,
        lengths: View,
        gates: str,
        backward: tuple[int, ...],
    ) -> None:
        self.given, self.weights, self.bias, self.lengths = given, weights, bias, lengths
        self.gates, self.backward, (self.y, *self.last) = gates, backward, out.results
        self.steps, self.batch, self.ways, self.hidden = self.y.shape
        self.t, dtype = target().tiling, given.dtype.computed
        self.width = self.t.width(dtype)
        self.blocks = ceil_div(self.hidden, self.width)  # of hidden units, with a panel per gate
        sums = self.blocks * len(gates) * self.t.vectors
        self.cycles = sums * (self.hidden // 2 + _CELL_CYCLES)  # for a step of one sample
        self.pitch = self.blocks * self.width
        # Two of each state: a step writes one while other threads still read the other.
        self.states = [common(dtype, 2 * self.ways * self.batch * self.pitch) for _ in self.last]
        self.most_rows = least(self.batch, _CHAIN_MICRO_PANELS * self.t.rows)
        columns = len(gates) * self.pitch
        self.sums = Rows(scratch(dtype, self.most_rows * columns), columns)

    def state_rows(self, state: Ptr, step: Int, way: Val) -> Rows:
        """A state before a step, with a row for each sample."""
        return Rows(state + (way * 2 + values.val(step) % 2) * self.batch * self.pitch, self.pitch)

    def copy_states(self, views: list[View], step: Int, *, into_views: bool) -> None:
        with loop(self.ways) as way, loop(self.batch) as sample:

            def copy(unit: Val, count: Int) -> None:
                point = Point({0: way, 1: sample}).along(2, unit, self.width, count)
                for state, view in zip(self.states, views, strict=True):
                    place = self.state_rows(state, step, way).row(sample) + unit
                    if into_views:
                        view.store(point, place.load(self.width))
                    else:
                        place.store(view.load(point).splat(self.width))

            vectors(self.hidden, self.width, copy)

    def project(self, step: Val, way: Val, samples: tuple[Val, Val], low: Val, high: Val) -> None:
        """The sums of blocks `low` to `high`, from the outputs of the step before."""
        t, h = self.t, self.state_rows(self.states[0], step, way)
        first, stop = low * len(self.gates), high * len(self.gates)
        together = side_by_side(t, 1)
        groups = values.ceil_div(stop - first, together)
        with loop(groups) as turn, loop(*samples, t.rows) as sample:
            panel = first + where(step % 2 == 0, turn, groups - 1 - turn) * together
            rows, count = minimum(samples[1] - sample, t.rows), minimum(stop - panel, together)
            sums = Rows(self.sums.row(sample - samples[0]) + panel * self.width, self.sums.pitch)
            self.weights.multiply(rows, Rows(h.row(sample), h.pitch), way, panel, count, sums)

    def update(self, step: Val, way: Val, sample: Val, sums: Ptr, low: Val, high: Val) -> None:
        """The cell, on blocks `low` to `high`. It prefetches for the next step."""
        is_backward = words(self.backward)[way] != 0
        time, later = (where(is_backward, self.steps - 1 - each, each) for each in (step, step + 1))
        index: dict[int, Int] = {0: time, 1: sample, 2: way}
        width, is_live = self.width, time < self.lengths.pointer({0: sample}).load()
        before, after = (
            [self.state_rows(state, each, way).row(sample) for state in self.states]
            for each in (step, step + 1)
        )

        def some_units(unit: Val, count: Int) -> None:
            given, recalled = {}, {}
            for gate, name in enumerate(self.gates):
                column = unit + gate * self.hidden
                given[name] = self.given.pointer(index | {3: column}).load(width, count)
                self.given.pointer(index | {0: later, 3: column}).prefetch(width)
                bias = self.bias.load(Point({0: way}).along(1, column, width, count))
                recalled[name] = (sums + unit * len(self.gates) + gate * width).load(width) + bias
            self.y.pointer(index | {0: later, 3: unit}).prefetch(width)
            old = [(row + unit).load(width) for row in before]
            new = next_states(given, recalled, *old)
            for row, following, kept in zip(after, new, old, strict=True):
                (row + unit).store(where(is_live, following, kept))
            self.y.store(Point(index).along(3, unit, width, count), where(is_live, new[0], 0))

        vectors(self.hidden, width, some_units, low * width, minimum(high * width, self.hidden))


def _teams(layer: _Layer, chains: Val) -> tuple[Val, Val]:
    """How many teams the threads form, and the members of each."""
    t, per_step = layer.t, layer.cycles * greatest(layer.most_rows, 2)  # one row waits for loads
    worthwhile = least(tunable("team", per_step // _LEAST_PART), layer.blocks, _MOST_MEMBERS)
    to_fit = ceil_div(layer.weights.bytes, greatest(tunable("part", t.l2_bytes * 5 // 8), 1))
    wanted = where(values.val(layer.batch) <= _FEW_SAMPLES, greatest(to_fit, 1), 1)
    teams = maximum(minimum(threads() // wanted, chains), 1)
    members = maximum(minimum(threads() // teams, worthwhile), 1)
    return where(members == 1, chains, teams), members


@kernel(
    packed_recurrent,
    Form.WHOLE,
    dtypes=FLOATS,
    inputs=[_DENSE, PANELS, AGNOSTIC, ANY_DTYPE],
    output=_DENSE,
)
def recurrent(
    out: Epilogue,
    given: View,
    panels: View,
    bias: View,
    lengths: View,
    *initial: View,
    gates: str,
    backward: tuple[int, ...],
) -> None:
    *_, hidden, width = panels.shape

    def by_tile(rows: Val, h: Rows, way: Val, panel: Val, count: Val, sums: Rows) -> None:
        right = Panels(panels.pointer({0: way, 1: panel}), hidden * width, count)
        multiply(target().tiling, rows, IndirectionBuffer.of(h, hidden), right, sums)

    weights = _Weights(product(panels.shape[1:]) * panels.dtype.bytes, by_tile)
    _run(_Layer(out, given, weights, bias, lengths, gates, backward), initial)


@kernel(
    few_bit_recurrent,
    Form.WHOLE,
    dtypes=[f16, bf16, f32],
    inputs=[_DENSE, AGNOSTIC, ANY_DTYPE, Takes(Format.ND, dtype="any")],
    output=_DENSE,
)
def recurrent_with_few_bits(
    out: Epilogue,
    given: View,
    bias: View,
    lengths: View,
    *others: View,
    encoding: str,
    block: int,
    gates: str,
    backward: tuple[int, ...],
) -> None:
    initial, panels = others[: len(out.results) - 1], others[len(out.results) - 1 :]
    planes, ways = PackedPlanes.of(panels, encoding, target().tiling), len(backward)

    def decoding(rows: Val, h: Rows, way: Val, panel: Val, count: Val, sums: Rows) -> None:
        right = planes.from_panel(way * (panels[0].shape[0] // ways) + panel)
        multiply_streaming(rows, h, right, sums, count, block, 0, out.view.shape[-1])

    weights = _Weights(product(panels[0].shape) // ways, decoding)
    _run(_Layer(out, given, weights, bias, lengths, gates, backward), initial)


def _run(layer: _Layer, initial: Sequence[View]) -> None:
    t, steps, batch, ways, blocks = layer.t, layer.steps, layer.batch, layer.ways, layer.blocks
    progress_words = ways * ceil_div(batch, t.rows) * _MOST_MEMBERS * PART_WORDS
    progress = common(i64, progress_words)
    with phase():
        layer.copy_states(list(initial), 0, into_views=False)
        with loop(0, progress_words, PART_WORDS) as word:
            progress[word] = 0
    with phase():
        each = values.ceil_div(batch, values.ceil_div(threads(), ways))
        height = clamp(values.ceil_div(each, t.rows), 1, _CHAIN_MICRO_PANELS) * t.rows
        chains = values.ceil_div(batch, height) * ways
        teams, members = _teams(layer, chains)
        cycles = steps * ways * greatest(batch, 2) * layer.cycles
        with (
            loop(*share(teams * members, cycles=cycles)) as seat,
            loop(seat // members, chains, teams) as chain,
        ):
            way, top = chain % ways, chain // ways * height
            samples = top, minimum(top + height, batch)

            def work(step: Val, part: Val) -> None:
                low, high = (blocks * (part + i) // members for i in (0, 1))
                layer.project(step, way, samples, low, high)
                with loop(*samples) as sample:
                    layer.update(step, way, sample, layer.sums.row(sample - top), low, high)

            own = progress + chain * (_MOST_MEMBERS * PART_WORDS)
            in_lockstep(own, seat % members, members, steps, work)
    with phase():
        layer.copy_states(layer.last, steps, into_views=True)
