"""What the compiler did, in words, for `Model.report`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from opweld.compiler.bands.chains import Chain
from opweld.compiler.diagnostics.quantised import quantised_layers
from opweld.compiler.diagnostics.storage import bytes_by_form
from opweld.compiler.memory import MemoryPlan
from opweld.compiler.schedule import Schedule
from opweld.ir import Composite, Module, Operation
from opweld.ir.sizes import estimate, product
from opweld.kernels.core.group import Group, is_scalar_source
from opweld.kernels.core.registry import kernel_of
from opweld.kernels.launch import Launch
from opweld.opset.callbacks import callback
from opweld.opset.views import copy

_SLOW = 100  # cycles per vector: a kernel that costs this works a lane at a time
_LARGE = 1 << 16  # elements, or bytes of weights


def layer_lines(module: Module) -> Iterator[str]:
    """What the portable passes found."""
    layers = Counter(op.name for op in module.body.walk() if isinstance(op.definition, Composite))
    yield f"layers:    {_tally(layers)}"
    yield from quantised_layers(module)


def _steps(op: Operation) -> list[Operation]:
    return [each for each in Group(op).ops if not is_scalar_source(each)] or [op]


def _layers(chain: Chain) -> str:
    return ", ".join(layer.name for layer in chain.layers)


def kernel_name(op: Operation | Chain) -> str:
    if isinstance(op, Chain):
        return f"bands of {_layers(op)}"
    return " + ".join(each.name for each in _steps(op))


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"


def report_lines(
    schedule: Schedule, memory: MemoryPlan, layers: Sequence[str], expanded: Sequence[str]
) -> Iterator[str]:
    target, launched = schedule.target, schedule.kernel_ops
    distinct = len({schedule.launch(op).routine for op in launched})
    weights = bytes_by_form(schedule.constants)
    yield f"target:    {target.cpu} ({target.triple}), {target.tiling.name} tiling"
    yield from layers
    yield f"kernels:   {len(launched)} launches of {distinct} distinct"
    for name, count in Counter(map(kernel_name, launched)).most_common():
        yield f"{count:9}  {name}"
    for names, count in Counter(map(_layers, dict.fromkeys(schedule.chains.values()))).items():
        yield f"bands:     {count} x {names}, if the tensors are large"
    if schedule.tuning:
        yield f"tuned:     {len(schedule.tuning)} kernels"
    yield f"weights:   {weights.total() / 1e6:.1f} MB, prepared once"
    if forms := [f"{n / 1e6:.1f} MB {form}" for form, n in weights.most_common() if n >= _LARGE]:
        yield f"stored:    {', '.join(forms)}"
    if expanded:
        yield f"expanded:  {', '.join(dict.fromkeys(expanded))}"
    yield f"workspace: {len(memory.slot_of)} buffers in {len(memory.slots) - 1} slots"
    if copies := [str(op.result.type) for op in launched if op.definition is copy]:
        yield f"copies:    {_tally(Counter(copies))}"
    if memory.on_heap:
        yield f"slow:      {len(memory.on_heap)} buffers depend on data, and are allocated per run"
    by_reason = defaultdict[str, Counter[str]](Counter)
    for op in launched:
        for reason, name in _slow_paths(op, schedule.launch(op)):
            by_reason[reason][name] += 1
    for reason, counts in by_reason.items():
        yield f"slow:      {reason}: {_tally(counts)}"


def _slow_paths(op: Operation, launch: Launch) -> Iterator[tuple[str, str]]:
    """Why a kernel is slower than the machine allows, and the name to blame."""
    if op.definition is callback:
        yield "calls Python, holding the GIL", op.attributes["function"].name
        return
    for step in _steps(op):
        if kernel_of(step).cost >= _SLOW:
            yield "computed a lane at a time", step.name
    if any(estimate(product(value.shape)) >= _LARGE for value in (*op.operands, *op.results)):
        for reason in launch.slow_paths:
            yield reason, kernel_name(op)
        if all(cycles == 0 for cycles in launch.cycles):
            yield "runs on one thread", kernel_name(op)
