"""A check that the model itself makes, on sizes or, through `read_size`, on data."""

from opweld.dtypes import boolean, i64
from opweld.ir import Operation, Shape, Size, Value, check, current_builder, structural
from opweld.ir.definition import no_regions
from opweld.ir.requirements import require_when_reached
from opweld.ir.sizes import at_most, least
from opweld.opset.elementwise import as_dtype
from opweld.opset.sources import size_of
from opweld.opset.views import reshape

_MOST_SIZES = 4  # in one error message


def _gives_nothing(op: Operation) -> None:
    check(not op.results and not op.defines, "has no results")


@structural(signature=_gives_nothing, regions=no_regions)
def assert_(*, margin: Size, otherwise: str, sizes: Shape = ()) -> None:
    """Fails with this message if `margin` is negative. Each `{}` stands for one of `sizes`.

    It is never dead code, and nor is an operation that holds it.
    """
    pieces = otherwise.split("{}")
    fits = len(pieces) - 1 == len(sizes) <= _MOST_SIZES and not set("".join(pieces)) & set("{}")
    check(fits, f"its message must have one pair of braces for each of up to {_MOST_SIZES} sizes")
    require_when_reached(margin, otherwise, *sizes)


def asserts(op: Operation) -> bool:
    inner = (each for block in op.blocks for each in block.walk())
    return op.definition is assert_ or any(each.definition is assert_ for each in inner)


def ensure(margin: Size, otherwise: str, *sizes: Size) -> None:
    """Build an `assert`, unless it cannot fail. Without `sizes`, the message may be any text."""
    if not at_most(0, margin):
        message = otherwise if sizes else otherwise.translate(str.maketrans("{}", "()"))
        current_builder().create(
            assert_, [], {"margin": margin, "otherwise": message, "sizes": sizes}
        )


def truth_of(x: Value) -> Size:
    """0 if the tensor's only element is zero, and otherwise 1."""
    return least(size_of(as_dtype(as_dtype(reshape(x, shape=()), boolean), i64), signed=False), 1)
