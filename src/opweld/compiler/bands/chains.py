"""Choosing the chains: runs of layers of which only the last has a result that others read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from opweld.backend.target import Tiling
from opweld.compiler.bands.layers import Layer, Tensor, Window, layer_of
from opweld.ir import Block, Operation, Size, Value
from opweld.ir.sizes import estimate, product, substitute, symbols_in
from opweld.kernels.core.registry import form_of
from opweld.passes.target.buffers import Placements

_MOST_LAYERS = 8
ROOM, _ROOM_FOR_WEIGHTS = 0.75, 0.625  # of L2: for weights and line buffers, and for weights alone
_TILES, _TILES_TO_STREAM = 4, 16  # register tiles in a band, at least
_LARGE = 512  # bands pay only on large tensors, so a size that varies counts as at least this
_MOST_SCALE, _MOST_HALO = 16, 64  # rows


class Span(NamedTuple):
    """Rows `a` to `b` of a chain's result need rows `a * scale - above` to `b * scale + below`.

    If the rows before `a` have just been computed, `above_if_warm` takes the place of `above`.
    """

    scale: int = 1
    above: int = 0
    below: int = 0
    above_if_warm: int = 0

    @property
    def halo(self) -> int:
        return max(self.above + self.below, 0)

    @property
    def kept(self) -> int:
        """The rows that one band leaves for the next."""
        return max(self.above_if_warm + self.below, 0)

    def through(self, window: Window) -> Span:
        stride, reach, before, _ = window
        below = (self.below - 1) * stride + reach - before
        above, above_if_warm = (rows * stride + before for rows in (self.above, -self.below))
        return Span(self.scale * stride, above, below, above_if_warm)


class LineBuffer(NamedTuple):
    """The rows that a thread holds of a tensor that stays inside the chain."""

    rows: Size  # of the whole tensor
    row_bytes: Size
    span: Span


@dataclass(frozen=True, eq=False)
class Chain:
    layers: Sequence[Layer]
    buffers: Mapping[Value, LineBuffer]  # by root

    @property
    def ops(self) -> list[Operation]:
        return [layer.op for layer in self.layers]

    @property
    def outside(self) -> list[Tensor]:
        """What the layers read from outside the chain, and at last its result."""
        return [x for layer in self.layers for x in layer.tensors if x.root not in self.buffers]

    @property
    def bytes_moved(self) -> Size:
        values = dict.fromkeys(x.value for x in self.outside)
        return sum(product(x.shape) * x.dtype.bytes for x in values)

    @property
    def weight_bytes(self) -> int:
        return sum(layer.weight_bytes for layer in self.layers)

    def streams_weights(self, tiling: Tiling) -> bool:
        """Whether they are too many to stay in L2 from one band to the next."""
        return self.weight_bytes > tiling.l2_bytes * _ROOM_FOR_WEIGHTS

    def fewest_rows(self, tiling: Tiling) -> Size:
        """A band needs enough pixels to fill register tiles, and to be worth fetching weights."""
        last = self.layers[-1]
        pixels = tiling.rows * (_TILES_TO_STREAM if self.streams_weights(tiling) else _TILES)
        return (pixels * last.channels - 1) // last.row_elements + 1


def most_buffer_bytes(tiling: Tiling) -> int:
    """Line buffers that overflow L2 are still small enough to stay in the next cache."""
    return 4 * tiling.l2_bytes


def find_chains(
    block: Block,
    kernels: Collection[Operation],
    placed: Placements,
    is_planned: Callable[[object], bool],
    tiling: Tiling,
) -> Iterator[Chain]:
    """The chains among the block's own `kernels`, if their sizes are known before it runs."""
    acting = [op for op in block.walk() if op in kernels or (op.operands and not form_of(op))]
    touching = defaultdict[Value, set[Operation]](set)
    for op in acting:
        for value in (*op.operands, *op.results):
            if value in placed:
                touching[placed[value].root].add(op)
    layers = (
        layer_of(op, placed) if op in kernels and is_planned(op.symbols) else None
        for op in acting
        if op.block is block
    )
    for _, run in groupby(layers, key=bool):
        yield from _best_cut(list(filter(None, run)), touching, tiling)


def _best_cut(
    run: Sequence[Layer], touching: Mapping[Value, set[Operation]], tiling: Tiling
) -> tuple[Chain, ...]:
    """Dynamic programming: `best[n]` is the gain and the chains of the first `n` layers."""
    best: list[tuple[int, tuple[Chain, ...]]] = [(0, ())]
    for stop in range(1, len(run) + 1):
        options = [best[-1]]
        for start in range(max(stop - _MOST_LAYERS, 0), stop - 1):
            if chain := _chain_of(run[start:stop], touching):
                gain, earlier = best[start]
                options.append((gain + _gain(chain, tiling), (*earlier, chain)))
        best.append(max(options, key=lambda option: option[0]))
    return best[-1][1]


def _chain_of(layers: Sequence[Layer], touching: Mapping[Value, set[Operation]]) -> Chain | None:
    *earlier, last = layers
    ops, inner = {layer.op for layer in layers}, {x.result.root: x.result for x in earlier}
    if last.result.root in inner or not all(
        root.producer and touching[root] <= ops for root in inner
    ):
        return None
    spans, written = {last.result.root: Span()}, set[Value]()
    for layer in reversed(layers):
        written.add(layer.result.root)
        if layer.result.root not in spans or layer.result.images != last.result.images:
            return None
        for x in layer.tensors:
            if x.root in inner and not _has_same_rows(x, inner[x.root]):
                return None
        for x in layer.operands:
            if x.root in written:  # it would be overwritten while another band needs it
                return None
            if x.root in inner:
                span = spans[layer.result.root].through(x.window)
                other = spans.get(x.root, span)
                if other.scale != span.scale or span.scale > _MOST_SCALE or span.halo > _MOST_HALO:
                    return None
                spans[x.root] = Span(*map(max, span, other))
    return Chain(
        layers, {root: LineBuffer(x.rows, x.row_bytes, spans[root]) for root, x in inner.items()}
    )


def _has_same_rows(x: Tensor, other: Tensor) -> bool:
    is_alike = (x.images, x.rows, x.row_bytes) == (other.images, other.rows, other.row_bytes)
    return is_alike and x.fills_rows


def _gain(chain: Chain, tiling: Tiling) -> int:
    """The bytes that would otherwise leave L2. They count for half if they only get to L3."""
    band, images = _large(chain.fewest_rows(tiling)), chain.layers[-1].result.images
    inside = held = most = 0
    for rows, row_bytes, span in chain.buffers.values():
        inside += max(_large(images * rows * row_bytes) - tiling.l2_bytes // 2, 0)
        held += min(band * span.scale + span.kept, _large(rows)) * _large(row_bytes)
        most += min(band * span.scale + span.halo, _large(rows)) * _large(row_bytes)
    if most > most_buffer_bytes(tiling):
        return 0
    fits = held + chain.weight_bytes < tiling.l2_bytes
    return inside if fits else inside // 2 * tiling.l2_bytes // max(held, tiling.l2_bytes)


def _large(size: Size) -> int:
    return estimate(substitute(size, {x: max(estimate(x), _LARGE) for x in symbols_in(size)}))
