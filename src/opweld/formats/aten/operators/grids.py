"""`grid_sample` and its gradients."""

from collections.abc import Sequence

from opweld.formats.aten.table import Out, need, translates, widened
from opweld.ir import Value
from opweld.opset.grids import PADDINGS, Sampler
from opweld.opset.resampling import Filter

_MODES = ("linear", "nearest", "cubic")


def _sampler(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Sampler:
    need(x.dtype is grid.dtype and x.dtype.is_float, "its image and grid are not floats alike")
    need(mode in range(3) and padding in range(3), "it has an unknown mode")
    return Sampler(Filter(_MODES[mode]), PADDINGS[padding], align_corners)


@translates("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(
    out: Out, x: Value, grid: Value, mode: int, padding: int, align_corners: bool
) -> Value:
    return _sampler(x, grid, mode, padding, align_corners)(x, widened(grid))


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
