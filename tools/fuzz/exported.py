"""Mutations of `.pt2` archives: of their bytes, and of the JSON that describes the program."""

import io
import json
import random
import zipfile

import torch

import opweld
from tools.fuzz import mutations


class _Branch(torch.nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, [x])[:, 1:].transpose(0, 1)


def _places(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, dict | list):
            yield from _places(value)


def _of_json(data, chance):
    places = list(_places(tree := json.loads(data)))
    parent, key = chance.choice(places)
    if chance.random() < 0.1:
        del parent[key]
    elif isinstance(parent[key], int):
        parent[key] = mutations.integer(chance)
    else:
        alike = [each[i] for each, i in places if type(each[i]) is type(parent[key])]
        parent[key] = json.loads(json.dumps(chance.choice(alike)))
    return json.dumps(tree)


class OfExported:
    def __init__(self, name, module, x):
        self.name, self.x, file = name, x, io.BytesIO()
        batch = {0: torch.export.Dim.DYNAMIC}
        torch.export.save(torch.export.export(module.eval(), (x,), dynamic_shapes=[batch]), file)
        self.data = file.getvalue()

    def kind(self, seed):
        return random.Random(f"kind {seed}").choice(["bytes", *["fields"] * 5])

    def mutated(self, seed, folder):
        chance, path = random.Random(seed), folder / "m.pt2"
        if self.kind(seed) == "bytes":
            path.write_bytes(mutations.of_bytes(self.data, chance))
        else:
            self._write_changed(path, chance)

        def load_and_run():
            model = opweld.load(path, threads=1)
            return model.run({info.name: self.x for info in model.inputs})

        return load_and_run

    def _write_changed(self, path, chance):
        with zipfile.ZipFile(io.BytesIO(self.data)) as old, zipfile.ZipFile(path, "w") as new:
            described = [each for each in old.infolist() if each.filename.endswith(".json")]
            (victim,) = chance.choices(described, [max(x.file_size - 20, 0) for x in described])
            for each in old.infolist():
                data = old.read(each)
                new.writestr(each.filename, _of_json(data, chance) if each is victim else data)


def subjects():
    nn = torch.nn
    torch.manual_seed(0)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    image = nn.Sequential(nn.Conv2d(2, 3, 2), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 2))
    text = nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), nn.Softmax(-1))
    return [
        OfExported("image", image, torch.rand(2, 2, 5, 5)),
        OfExported("text", text, torch.ones(2, 3, dtype=torch.int64)),
        OfExported("branch", _Branch(), torch.rand(2, 3)),
    ]
