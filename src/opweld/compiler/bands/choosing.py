"""Cutting a program's kernels into the chains that would gain most from bands."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from itertools import groupby

from opweld.backend.target import Tiling
from opweld.compiler.bands.chains import (
    SPILL_BANDWIDTH,
    WORK_PER_HIDDEN_CYCLE,
    Chain,
    cached_bytes,
    chain_of,
    most_buffer_bytes,
)
from opweld.compiler.bands.layers import Layer, layer_of
from opweld.dtypes import f32
from opweld.ir import Block, Operation, Size, Value
from opweld.ir.sizes import estimate, substitute, symbols_in
from opweld.kernels.core.registry import form_of
from opweld.passes.target.buffers import Placements

_MOST_LAYERS = 8
_LARGE = 512  # bands pay only on large tensors, so a size that varies counts as at least this


def find_chains(
    block: Block,
    kernels: Collection[Operation],
    placed: Placements,
    may_join: Callable[[Operation], bool],
    tiling: Tiling,
) -> Iterator[Chain]:
    """The chains among the block's own `kernels`."""
    acting = [op for op in block.walk() if op in kernels or (op.operands and not form_of(op))]
    touching = defaultdict[Value, set[Operation]](set)
    for op in acting:
        for value in (*op.operands, *op.results):
            if value in placed:
                touching[placed[value].root].add(op)
    layers = (
        layer_of(op, placed) if op in kernels and may_join(op) else None
        for op in acting
        if op.block is block
    )
    large = cache(_large)
    for _, run in groupby(layers, key=bool):
        yield from _best_cut(list(filter(None, run)), touching, lambda x: _gain(x, tiling, large))


def _best_cut(
    run: Sequence[Layer], touching: Mapping[Value, set[Operation]], gain: Callable[[Chain], int]
) -> tuple[Chain, ...]:
    """Dynamic programming: `best[n]` is the gain and the chains of the first `n` layers."""
    best: list[tuple[int, tuple[Chain, ...]]] = [(0, ())]
    for stop in range(1, len(run) + 1):
        options = [best[-1]]
        for start in range(max(stop - _MOST_LAYERS, 0), stop - 1):
            if chain := chain_of(run[start:stop], touching):
                so_far, earlier = best[start]
                options.append((so_far + gain(chain), (*earlier, chain)))
        best.append(max(options, key=lambda option: option[0]))
    return best[-1][1]


def _gain(chain: Chain, tiling: Tiling, large: Callable[[Size], int]) -> int:
    """The cycles that the shortest bands would save. Those that overflow L2 save fewer."""
    last, l2 = chain.layers[-1], tiling.l2_bytes
    images, row = large(last.result.images), max(large(last.row_elements), 1)
    band = -(-chain.fewest_elements(tiling) // row)
    inside = warm = cold = 0
    for rows, row_bytes, span in chain.buffers.values():
        inside += max(images * large(rows) * large(row_bytes) - cached_bytes(tiling), 0)
        warm += min(band * span.scale + span.kept, large(rows)) * large(row_bytes)
        cold += min(band * span.scale + span.halo, large(rows)) * large(row_bytes)
    if cold > most_buffer_bytes(tiling):
        return 0
    work = sum(large(x.result.rows) * large(x.row_elements) * x.vector_cycles for x in chain.layers)
    bands = -(-large(last.result.rows) // band)
    lost = work // tiling.lanes(f32) // WORK_PER_HIDDEN_CYCLE + bands * chain.band_cycles(tiling)
    saved = inside // SPILL_BANDWIDTH - images * lost
    return saved if warm + chain.weight_bytes < l2 else saved // 2 * l2 // max(warm, l2)


def _large(size: Size) -> int:
    return estimate(substitute(size, {x: max(estimate(x), _LARGE) for x in symbols_in(size)}))
