"""Reads damaged copies of Paddle models: `python -m tests.support.paddle_fuzzing FIRST:LAST
FOLDER...`.

It has a process of its own, for the caps. It prints how many were read, and how many refused.
"""

import json
import random
import resource
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import opweld
from opweld.formats.paddle.messages import decoded
from opweld.formats.paddle_paths import graph_file

MOST_BYTES, MOST_SECONDS = 3 << 30, 10  # of address space, and of processor time for each copy
INTEGERS = [0, 1, -1, 2, -2, 3, 7, -7, 1000, 10**6, 2**31 - 1, -(2**31), 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e-30, 1e9, 1e30, -1e30, float("inf"), float("nan")]
ODDITIES = [None, True, "", "x", [], [[]], {}, 2**64, *INTEGERS, *FLOATS]


def damaged_bytes(data, chance):
    at = chance.randrange(min(len(data), chance.choice([40, len(data)])))
    noise = chance.choice([b"", b"\0", b"\xff" * 4, b"\xff" * 8, chance.randbytes(2)])
    return data[:at] + noise + data[at + len(noise) :] if noise else data[:at]


def _json_places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list) and key not in ("OA", "DA"):  # which are not read
            yield from _json_places(child)


def damaged_json(data, chance):
    document = json.loads(data)
    places = list(_json_places(document))
    wanted = chance.choice(["D", "D", "%", "#", None])  # data, operands, names, or anything
    places = [(node, key) for node, key in places if wanted in (key, None)]
    for node, key in chance.sample(places, min(len(places), chance.randint(1, 2))):
        (other, its_key), old = chance.choice(places), node[key]
        like = {int: INTEGERS, float: FLOATS, bool: [not old]}.get(type(old), ODDITIES)
        fewer_or_more = [old[1:], old + old[:1]] if isinstance(old, list) else like
        choices = chance.choice([like, fewer_or_more, [other[its_key]], ODDITIES])
        node[key] = json.loads(json.dumps(chance.choice(choices)))
    return json.dumps(document).encode()


def _fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                if not getattr(child, "name", b"").startswith(b"op_"):  # call stacks and roles
                    yield from _fields(child)


def damaged_protobuf(data, chance):
    program = decoded("Program", data)
    fields = list(_fields(program))
    message, field = chance.choice(fields)
    old = getattr(message, field.name)
    if field.message_type or chance.random() < 0.1:
        if hasattr(old, "pop"):
            old.pop(chance.randrange(len(old)))
        else:
            message.ClearField(field.name)
        return program.SerializeToString()
    new = getattr(chance.choice([m for m, f in fields if f == field]), field.name)
    new = chance.choice(new) if hasattr(new, "pop") else new
    others = {int: INTEGERS[:-2], float: FLOATS, bool: [True, False]}.get(type(new), [new, b"\xff"])
    new = chance.choice([new, chance.choice(others)])
    if not hasattr(old, "pop"):
        setattr(message, field.name, new)
    elif chance.random() < 0.2:
        old.append(new)
    else:
        old[chance.randrange(len(old))] = new
    return program.SerializeToString()


def damaged_copy(model, folder, chance):
    graph = graph_file(model)
    files = {path.name: path.read_bytes() for path in sorted(model.glob("inference.*"))}
    name, damage = graph.name, damaged_json if graph.suffix == ".json" else damaged_protobuf
    if chance.random() < 0.15:
        name, damage = chance.choice([name for name in files if files[name]]), damaged_bytes
    for each, data in (files | {name: damage(files[name], chance)}).items():
        (folder / each).write_bytes(data)
    return folder


def outcome(models, seed):
    chance = random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        copy = damaged_copy(model := chance.choice(models), Path(folder), chance)
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
        try:
            opweld.read(copy).verify()
        except opweld.Error:
            return "refused"
        except Exception:
            print(f"seed {seed}, {model}:", traceback.format_exc(-4), file=sys.stderr)
            return "failed"
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    return "read"


def _overdue(*_):
    raise RuntimeError(f"it took over {MOST_SECONDS} s")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    signal.signal(signal.SIGPROF, _overdue)
    seeds, models = range(*map(int, sys.argv[1].split(":"))), list(map(Path, sys.argv[2:]))
    print(json.dumps(Counter(outcome(models, seed) for seed in seeds)))
