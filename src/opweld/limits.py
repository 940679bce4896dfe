"""How large a model may be. Each limit is far above real models; past it, a file is refused."""

MOST_NODES = 1_000_000  # with every call of a function counted as its body
DEEPEST_NESTING = 40  # of subgraphs and calls together
DEEPEST_TEXT = 64  # of regions, lists and sizes in the text form
MOST_AXES, NUMPY_AXES = 32, 64  # of a tensor in a file, and of any other
MOST_ELEMENTS = 2**48  # of a tensor
MOST_IF_EMPTY = 2**30  # the product of an empty tensor's other axes, which kernels may loop over
FARTHEST_STEP = 2**32  # a window's stride, dilation or padding

MOST_UNROLLED = 4096  # the pieces that one node is written out as, such as a window's taps
MOST_TERMS = 10_000  # of a symbolic size
LONGEST_SIZE = 200_000  # characters


def most_operations(nodes: int) -> int:
    """That translating may build. Each loop is traced again, so nests take exponentially many."""
    return 100_000 + 200 * nodes


def most_folded_bytes(stored_bytes: int) -> int:
    """Of the constants that are computed from those that a model stores."""
    return 2**32 + 32 * stored_bytes
