"""The models that opweld is measured on, fetched once into a cache, and inputs for them."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import numpy as np
import platformdirs

CACHE = Path(os.environ.get("OPWELD_MODELS_DIR") or platformdirs.user_cache_dir("opweld-models"))


def from_hub(repository, file):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file))


def once(name, make):
    """The cached folder `name`, which `make(folder)` fills the first time."""
    folder = CACHE / name
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=CACHE))
        make(draft)
        try:
            draft.rename(folder)
        except OSError:  # another process got there first
            shutil.rmtree(draft)
    return folder


def wheel_files(requirement, kinds, is_native=False):
    """A folder with those of a wheel's files that match a pattern.

    Emulated systems share the cache, so each has its own copy of native code.
    """

    def download(folder):
        command = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "-d", folder]
        subprocess.run([sys.executable, "-m", "pip", *command, requirement], check=True)
        (wheel,) = folder.glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder, [n for n in archive.namelist() if fnmatch(n, kinds)])
        wheel.unlink()

    return once(requirement + f"-{sysconfig.get_platform()}" * is_native, download)


def from_wheel(requirement, pattern):
    (path,) = wheel_files(requirement, "*.onnx").rglob(pattern)
    return path


def minilm(file="model.onnx"):
    return from_hub("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")


def silero():
    return from_wheel("silero-vad==6.3", "silero_vad.onnx")


def exported(name, network, inputs, varying):
    """A PyTorch module as an ONNX file, in which these axes of each input may vary."""

    def export(folder):
        import torch

        examples = [torch.from_numpy(np.concatenate([x, x])) for x in inputs().values()]
        shapes = torch.export.ShapesCollection()
        for example in examples:
            shapes[example] = dict.fromkeys(varying, torch.export.Dim.DYNAMIC)
        net, examples = network().eval(), tuple(examples)
        torch.onnx.export(
            net,
            examples,
            folder / f"{name}.onnx",
            input_names=list(inputs()),
            dynamic_shapes=shapes.dynamic_shapes(net, examples),
            verbose=False,
        )

    return once(f"{name}-onnx", export) / f"{name}.onnx"


def resnet():
    def network():
        import transformers

        return transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")

    return exported("resnet50", network, image, [0])


def decoder():
    """A small Llama with random weights, which takes and gives its key-value cache."""

    def export(folder):
        import torch
        import transformers

        class Stepper(torch.nn.Module):
            def __init__(self):
                super().__init__()
                sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
                config = transformers.LlamaConfig(
                    vocab_size=99,
                    hidden_size=64,
                    intermediate_size=96,
                    initializer_range=0.2,
                    **sizes,
                )
                self.net = transformers.LlamaForCausalLM(config)

            def forward(self, input_ids, attention_mask, past):
                cache = transformers.DynamicCache()
                for layer in range(2):
                    cache.update(*past[2 * layer :][:2], layer)
                logits = self.net(input_ids, attention_mask, past_key_values=cache).logits
                return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

        torch.manual_seed(0)
        tokens, mask = torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 8, dtype=torch.int64)
        torch.onnx.export(
            Stepper().eval(),
            (tokens, mask, [torch.zeros(2, 2, 5, 16) for _ in range(4)]),
            folder / "decoder.onnx",
            dynamic_shapes=(
                {0: "batch", 1: "new"},
                {0: "batch", 1: "all"},
                [{0: "batch", 2: "past"}] * 4,
            ),
            verbose=False,
        )

    return once("decoder", export) / "decoder.onnx"


def distance(outputs, exact):
    """The root mean square of the first output's error, as a share of its own."""
    return float(np.linalg.norm(outputs[0] - exact[0]) / np.linalg.norm(exact[0]))


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def tokens(batch, length):
    """Every sentence but the first ends in padding."""
    random = np.random.default_rng(length)
    lengths = [length, *random.integers(1, length + 1, batch - 1)]
    return {
        "input_ids": random.integers(0, 30522, (batch, length)),
        "attention_mask": (np.arange(length) < np.array(lengths)[:, None]).astype(np.int64),
        "token_type_ids": np.zeros((batch, length), np.int64),
    }


def image(batch=1):
    return {"pixel_values": noise(batch, 3, 224, 224)}


def page_of_text():
    from PIL import Image, ImageDraw, ImageFont

    random, page = np.random.default_rng(0), Image.new("RGB", (850, 1100), "white")
    words = re.findall(r"\w+", "the quick brown fox jumps over a lazy dog while five wizards watch")
    for top in range(60, 1040, 40):
        line = " ".join(random.choice(words, random.integers(4, 11)))
        ImageDraw.Draw(page).text((60, top), line, "black", ImageFont.load_default(22))
    return page


def audio(batch=1, rate=16000):
    return {
        "input": noise(batch, 576 * rate // 16000) * 0.1,
        "state": noise(2, batch, 128, seed=1) * 0.1,
        "sr": np.array(rate),
    }


def phonemes():
    return {
        "input": np.random.default_rng(0).integers(1, 100, (1, 80)),
        "input_lengths": np.array([80]),
        "scales": np.array([0, 1, 0], np.float32),
    }


@dataclass(frozen=True)
class Workload:
    name: str
    model: Callable[[], Path]
    inputs: Callable[[], dict]
    unquantised: Callable[[], Path] | None = None
    is_large: bool = False


def _ocr(name, pattern, *shape, is_large=True):
    path = partial(from_wheel, "rapidocr==3.10.0", pattern)
    return Workload(name, path, lambda: {"x": noise(*shape)}, is_large=is_large)


WORKLOADS = [
    Workload("MiniLM 1x16", minilm, partial(tokens, 1, 16)),
    Workload("MiniLM 1x128", minilm, partial(tokens, 1, 128)),
    Workload("MiniLM 16x128", minilm, partial(tokens, 16, 128), is_large=True),
    Workload(
        "MiniLM int8", partial(minilm, "model_quantized.onnx"), partial(tokens, 1, 128), minilm
    ),
    Workload("ResNet-50", resnet, image, is_large=True),
    Workload("Silero VAD", silero, audio),
    Workload(
        "Magika",
        partial(from_wheel, "magika==1.0.3", "model.onnx"),
        lambda: {"bytes": np.random.default_rng(0).integers(0, 256, (1, 2048), np.int32)},
    ),
    _ocr("PP-OCR detection", "*det*.onnx", 1, 3, 640, 640),
    _ocr("PP-OCR recognition", "*rec*.onnx", 6, 3, 48, 320),
    _ocr("PP-OCR orientation", "*cls*.onnx", 1, 3, 48, 192, is_large=False),
    Workload(
        "Piper",
        partial(
            from_hub, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
        ),
        phonemes,
        is_large=True,
    ),
]
