"""Seeded PyTorch functions full of views and in-place changes, and the tensors to call them on.

Every value is a small whole number, so results can be compared exactly.
"""

import random
from typing import NamedTuple

import torch

# Each is an n by m view of a flat buffer `b`, from the offset `o`.
LAYOUTS = (
    "b[: n * m].view(n, m)",
    "b[o : o + n * m].view(n, m)",
    "b[o : o + n * m].view(m, n).t()",
    "b[: 2 * n * m].view(n, 2 * m)[:, m:]",
    "b[o : o + 2 * n * m].view(n, 2 * m)[:, ::2]",
    "b[o : o + 2 * n * m].view(2 * n, m)[1::2]",
    "b[o : o + m * (n + 3)].view(m, n + 3)[:, 1:-2].t()",
    "b[o : o + m].expand(n, m)",
)
VIEWS = (
    *("{x}[1:]", "{x}[:-1]", "{x}[::2]", "{x}[..., 1:3]", "{x}[..., 1::2]", "{x}[1]", "{x}[-1]"),
    *("{x}[..., 0]", "{x}[None]", "{x}.squeeze(0)", "{x}.t()", "{x}.transpose(0, -1)", "{x}.mT"),
    *("{x}.chunk(2)[0]", "{x}.chunk(2, -1)[1]", "{x}.split([1, {x}.shape[0] - 1])[1]"),
    *("{x}[:2].unbind()[1]", "{x}.narrow(-1, 1, 2)", "{x}[{x}.shape[0] // 2 :]", "{x}.diagonal()"),
    *("{x}.diagonal(1)", "{x}.view(-1)", "{x}.reshape(-1)", "{x}.flatten()", "{x}.contiguous()"),
    *("{x}.view_as({x})", "{x}.detach()", "{x}.expand(2, *{x}.shape)", "{x}.expand_as({x})"),
)
WINDOWS = (
    *("{x}.unfold(-1, 2, 3)", "{x}.unfold(0, 2, 1)", "{x}.as_strided((2, 2), (3, 1))"),
    *("{x}.as_strided((3,), (2,), 1)", "{x}.as_strided((2,), ({x}.stride(0),))"),
    *("torch.as_strided_copy({x}, (3,), (2,))", "{x} + {x}.stride(-1)"),
    "{x} + {x}.storage_offset()",
)
COMPUTATIONS = (
    *("{x} + {k}", "{x} * 2", "-{x}", "{x}.clone()", "{x}.flip(0)", "{x}.sum(0)", "{x} + {y}"),
    *("{x} - {y}", "{x}.cumsum(-1)", "torch.cat([{x}, {y}])", "{x} + {x}.shape[0]"),
    *("torch.where({x} > {k}, {x}, {y})", "{x}.abs()", "{x} @ ({y} > 0).float().mT"),
    *("torch.cat([{x} + {k}, -{y}])", "torch.cat([{x}, {y} * 2], -1)", "torch.cat([{x}] * 9)"),
    *("torch.stack([-{x}, {y}.abs()])", "torch.cat({x}.chunk(2)[::-1])", "{x}.roll(1, 0)"),
    *("F.pad({x} + {k}, (1, 2), value={k})", "F.pad(-{x}, (2, 1), mode='reflect')"),
)
CHANGES = (
    *("{x}.add_({k})", "{x}.mul_(2)", "{x}.neg_()", "{x}.zero_()", "{x}.fill_({k})"),
    *("{x}.copy_({y})", "{x}.add_({y})", "{x} -= {y}", "{x}[0] = {k}", "{x}[1:] = {y}[:-1]"),
    *("{x}[..., -1] += {y}[..., 0]", "{x}.clamp_(max={k})", "{x}.cumsum_(0)", "{x}.tril_()"),
    *("{x}.masked_fill_({y} > 0, {k})", "{x}[torch.tensor([2, 0])] = {k}", "{x}.relu_()"),
    *("{x}.index_add_(0, torch.tensor([1, 1]), {y}[:2])", "torch._foreach_add_([{x}], {k})"),
    *("{x}.copy_(torch.cat([{y}[1:] * 2, -{y}[:1]]))", "{x}.copy_(F.pad(-{y}[..., 2:], (1, 1)))"),
    *("{x}.copy_(torch.cat([-{x}[1:], {x}[:1] + {k}]))", "{x}[torch.tensor([1])] = {y}[:1] + {k}"),
    "torch.add({y}.broadcast_to({x}.shape), {k}, out={x})",
)


class Call(NamedTuple):
    n: int
    m: int
    places: list  # for each input: the number of its buffer, its layout and its offset
    learns: bool

    def tensors(self):
        """The buffers' leaves, the buffers, and the inputs."""
        generator, size = torch.Generator().manual_seed(self.n), 4 * self.n * self.m + 16
        leaves = [
            torch.randint(-9, 10, (size,), generator=generator).float().requires_grad_(self.learns)
            for _ in self.places
        ]
        buffers = [leaf.clone() for leaf in leaves]
        inputs = [
            eval(layout, {"b": buffers[i], "n": self.n, "m": self.m, "o": offset})
            for i, layout, offset in self.places
        ]
        return leaves, buffers, inputs


class Case(NamedTuple):
    source: str
    dynamic: bool | None
    calls: list[Call]
    used: list[int]  # the results that the loss depends on

    def function(self):
        scope = {"torch": torch, "F": torch.nn.functional, "__name__": __name__}
        exec(self.source, scope)
        return scope["function"]


def memory(x):
    return x.untyped_storage().data_ptr()


def _calls(rng, dynamic):
    count, learns = rng.choice((1, 2, 2, 3)), rng.random() < 0.2
    layouts = rng.choices(LAYOUTS, (3, 2, 2, 3, 2, 2, 2, 1), k=count)
    sizes = rng.choice(([(4, 6), (8, 10), (6, 8)], [(5, 7), (7, 9), (9, 5)], [(5, 5), (7, 7)]))
    sizes = sizes[:1] * 3 if dynamic is False else sizes
    sharing = rng.sample(range(len(sizes)), rng.choice((0, 0, 1, 2)))
    calls = []
    for turn, (n, m) in enumerate(sizes):
        places = [
            (0 if turn in sharing else i, layout, rng.choice((2, 3, 11, 13)))
            for i, layout in enumerate(layouts)
        ]
        calls.append(Call(n, m, places, learns))
    return calls


def _source(calls, lines, results):
    parameters = ", ".join(f"x{i}" for i in range(len(calls[0].places)))
    body = "".join(f"    {line}\n" for line in (*lines, f"return {', '.join(results)},"))
    return f"def function({parameters}):\n{body}"


def _in_eager(calls, lines, results):
    """The results of each call, or None if eager refuses one."""
    function, found = Case(_source(calls, lines, results), None, calls, []).function(), []
    try:
        for call in calls:
            found.append(function(*call.tensors()[2]))
            if losses := [y.sum() for y in found[-1] if y.requires_grad]:
                sum(losses).backward()
    except (RuntimeError, IndexError):
        return None
    return found


def _repeats_memory(x):
    places = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return len(places.unique()) < x.numel()


def random_case(seed):
    rng = random.Random(seed)
    dynamic = rng.choice((True, True, True, None, False))
    calls = _calls(rng, dynamic)
    names, lines = [f"x{i}" for i in range(len(calls[0].places))], []
    length, values = rng.randint(3, 7), _in_eager(calls, [], names)
    while len(lines) < length:
        kind = rng.choices((VIEWS, WINDOWS, COMPUTATIONS, CHANGES), (10, 1, 5, 10))[0]
        i, j = (max(rng.choices(range(len(names)), k=k)) for k in (2, 1))
        x, y, new = names[i], names[j], [] if kind is CHANGES else [f"v{len(lines)}"]
        # Eager's own result is undefined where a write overlaps itself, or its source.
        if kind is CHANGES and any(_repeats_memory(each[i]) for each in values):
            length -= rng.random() < 0.2
            continue
        if kind is CHANGES and any(memory(each[i]) == memory(each[j]) for each in values):
            y += ".clone()"
        line = " = ".join([*new, rng.choice(kind).format(x=x, y=y, k=rng.randint(1, 5))])
        found = _in_eager(calls, [*lines, line], names + new)
        if found and all(each[-1].numel() for each in found):
            lines, names, values = [*lines, line], names + new, found
    results = [*rng.sample(names, min(len(names), rng.randint(1, 3))), f"{rng.choice(names)} * 3"]
    used = rng.sample(range(len(results)), rng.randint(1, len(results)))
    return Case(_source(calls, lines, results), dynamic, calls, used)
