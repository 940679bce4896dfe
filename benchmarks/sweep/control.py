"""Control flow, sequences and optionals."""

from benchmarks.sweep.case import graph, integers, mask, weight


def _trips(count):
    return integers("", count, count + 1)


def _loop(title, body, *operands):
    """`x0` is the number of trips, and `x1` is the first `h`."""
    text = f"""y0 = Loop<body = step (int64 i, bool on, float[a,b] h)
        => (bool go, float[c,d] next) {{ go = Identity(on) {body} }}>(x0, , x1)"""
    return graph(f"Loop {title}", text, *operands)


_STEP = "mixed = MatMul(h, x2) next = Tanh(mixed)"
_SCAN = """last, y0 = Scan<num_scan_inputs = 1, body = step (float[a,b] h, float[a,b] x)
    => (float[a,b] next, float[a,b] y) {
    kept = Mul(h, x2) next = Add(kept, x) y = Identity(next) }>(x0, x1)"""
_IF = """y0 = If<then_branch = yes () => (float[a,b] p) { p = Relu(x1) },
    else_branch = no () => (float[a,b] q) { q = Neg(x1) }>(x0)"""
_COLLECT = """none = SequenceEmpty()
    rows = Loop<body = step (int64 i, bool on, seq(float[1,n]) s) => (bool go, seq(float[1,n]) t) {
        go = Identity(on) k = Cast<to = 1>(i) row = Add(x1, k) t = SequenceInsert(s, row)
    }>(x0, , none)
    y0 = ConcatFromSequence<axis = 0>(rows)"""
_EDIT = """pieces = SplitToSequence(x0) fewer = SequenceErase(pieces)
    y0 = ConcatFromSequence<axis = 0>(fewer) y1 = SequenceLength(fewer)"""
_MAP = """pieces = SplitToSequence(x0)
    mapped = SequenceMap<body = each (float[a,b,c] p) => (float[a,b,c] q) { q = Relu(p) }>(pieces)
    y0 = ConcatFromSequence<axis = 0>(mapped)"""
_PICK = "both = SequenceConstruct(x0, x1) y0 = SequenceAt(both, x2)"
_OPTIONAL = "o = Optional(x0) y0 = OptionalGetElement(o) y1 = OptionalHasElement(o)"

CASES = [
    *(
        _loop("of products", _STEP, _trips(100), f"1?x{n}", weight(f"{n}x{n}"))
        for n in (128, 256, 384)
    ),
    _loop("that appends", "next = Concat<axis = 0>(h, x2)", _trips(1000), "1x256", "1x256"),
    graph("Scan", _SCAN, "256x16", "200?x256x16", 0.9),
    graph("If", _IF, mask(""), "512x768"),
    graph("SequenceInsert in a Loop", _COLLECT, _trips(500), "1x256"),
    graph("SequenceErase", _EDIT, "64?x32x256", outputs=2),
    graph("SequenceMap", _MAP, "16x64x256"),
    graph("SequenceAt", _PICK, "512x768", "512x768", integers("", 0, 2)),
    graph("Optional", _OPTIONAL, "512x768", outputs=2),
]
