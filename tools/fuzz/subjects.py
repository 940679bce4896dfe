"""What a seed stands for. `mutated` does the preparation, and gives the call that is on trial."""

import contextlib
import io
import json
import random
from functools import cached_property

import numpy as np

import opweld
from opweld.cli.inputs import gather_inputs
from tools.fuzz import mutations, nodes

KINDS = ["fields"] * 8 + ["bytes"] * 4 + ["text"] * 4 + ["inputs"] * 3 + ["input files"]


def _load_and_run(source, feeds):
    model = opweld.load(source, threads=1)
    return model.run({info.name: feeds.get(info.name) for info in model.inputs})


class OfSample:
    def __init__(self, sample):
        self.name, self.model, self.feeds = sample

    @cached_property
    def loaded(self):
        return opweld.load(self.model.SerializeToString(), threads=1)

    @cached_property
    def module(self):
        """None if it has no one graph, and so no text form."""
        with contextlib.suppress(opweld.Error):
            return opweld.read(self.model.SerializeToString())
        return None

    def kind(self, seed):
        kind = random.Random(f"kind {seed}").choice(KINDS)
        return "fields" if kind == "text" and not self.module else kind

    def mutated(self, seed, folder):
        chance, kind, feeds = random.Random(seed), self.kind(seed), self.feeds
        if kind == "inputs":
            feeds = mutations.of_inputs(feeds, chance)
            return lambda: self.loaded.run(feeds)
        if kind == "input files":
            options = self._input_files(chance, folder)
            return lambda: self.loaded.run(gather_inputs(self.loaded, options, []))
        if kind == "bytes":
            source = mutations.of_bytes(self.model.SerializeToString(), chance)
        elif kind == "text":
            source = self._text_files(chance, folder)
        else:
            source, feeds = mutations.of_fields(self.model, feeds, chance)
        return lambda: _load_and_run(source, feeds)

    def _text_files(self, chance, folder):
        opweld.write(self.module, path := folder / "m.opw")
        if chance.random() < 0.2:
            victim = chance.choice(sorted(folder.glob("m.opw*")))  # the text, or its weights
            victim.write_bytes(mutations.of_bytes(victim.read_bytes(), chance))
        else:
            path.write_text(mutations.of_text(path.read_text("utf-8"), chance), "utf-8")
        return path

    def _input_files(self, chance, folder):
        victim, options = chance.choice([*self.feeds] or [""]), []
        for name, given in self.feeds.items():
            suffix, file = chance.choice([".npy", ".npz", ".json"]), io.BytesIO()
            if suffix == ".json":
                file.write(json.dumps(given, default=lambda x: x.tolist()).encode())
            elif isinstance(given, list) or suffix == ".npz":
                save = chance.choice([np.savez, np.savez_compressed])
                save(file, *given if isinstance(given, list) else [given])
            else:
                np.save(file, given)
            data, path = file.getvalue(), folder / f"input{len(options)}{suffix}"
            path.write_bytes(mutations.of_bytes(data, chance) if name == victim else data)
            options.append(f"{name}={path}")
        return options


class OfOperator:
    def __init__(self, name):
        self.name = name

    def kind(self, seed):
        return "nodes"

    def mutated(self, seed, folder):
        source, feeds = nodes.random_node(self.name, random.Random(seed))
        return lambda: _load_and_run(source, feeds)
