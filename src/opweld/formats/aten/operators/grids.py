"""`grid_sample` and its gradients."""

from collections.abc import Sequence

from opweld.formats.aten.table import Out, need, translates, widened
from opweld.ir import Value
from opweld.opset.grids import PADDINGS, Sampler
from opweld.opset.reductions import reduce_sum
from opweld.opset.resampling import Filter
from opweld.opset.views import moved_axis

_MODES = ("linear", "nearest", "cubic")


def _sampler(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Sampler:
    need(x.dtype is grid.dtype and x.dtype.is_float, "its image and grid are not floats alike")
    need(mode in range(3) and padding in range(3), "it has an unknown mode")
    return Sampler(Filter(_MODES[mode]), PADDINGS[padding], align_corners)


@translates("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(
    out: Out, x: Value, grid: Value, mode: int, padding: int, align_corners: bool
) -> Value:
    sampler, grid = _sampler(x, grid, mode, padding, align_corners), widened(grid)
    y, kind = sampler(x, grid), (sampler.filter.mode, sampler.padding)
    if x.rank == 4 and (kind == ("linear", "zeros") or "cubic" in kind):
        # In these, eager gives NaN for a point that is not finite.
        return widened(y) + moved_axis(reduce_sum(grid * 0, axes=(3,)), -1, 1)
    return y


@translates("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(
    out: Out,
    grad: Value,
    x: Value,
    grid: Value,
    mode: int,
    padding: int,
    align_corners: bool,
    wanted: Sequence[bool],
) -> list[Value | None]:
    sampler = _sampler(x, grid, mode, padding, align_corners)
    operands = list(map(widened, (grad, x, grid)))
    for_x = sampler.image_gradient(*operands) if wanted[0] else None
    return [for_x, sampler.grid_gradient(*operands)]
