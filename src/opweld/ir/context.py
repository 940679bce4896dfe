"""The ambient state that lets `x + y` build an operation."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

from opweld.errors import Error

if TYPE_CHECKING:
    from opweld.ir.builder import Builder
    from opweld.ir.definition import Definition

BUILT_IN: dict[str, Definition[...]] = {}
USERS_OWN: dict[str, Definition[...]] = {}

# The names that a user's operation cannot take. The list is closed: any other built-in operation
# gives way to a user's of the same name, so that adding one breaks no program and no stored file.
RESERVED_NAMES = frozenset(
    """abs add and attention average_pool batch_norm bias_add broadcast_to callback cast ceil concat
    constant conv conv_transpose copy cos depthwise_conv div equal erf exp floor from_sizes fused
    gather gelu hard_sigmoid hard_swish if iota layer_norm less less_equal linear log log_softmax
    matmul max max_pool mean min mul name_size narrow neg not or pack packed_conv packed_matmul pad
    padded_average_pool pow prelu read_size reduce_max reduce_min reduce_prod reduce_sum relu
    reshape rms_norm rotary sigmoid silu sin softmax sqrt sub tanh transpose true_indices where
    while yield""".split()  # noqa: SIM905
)

active_builder: ContextVar[Builder | None] = ContextVar("builder", default=None)


def definition_named(name: str) -> Definition[...] | None:
    return USERS_OWN.get(name) or BUILT_IN.get(name)


def current_builder() -> Builder:
    builder = active_builder.get()
    if builder is None:
        raise Error("operations can only be created while a module, rule or pattern is being built")
    return builder
