"""`opweld quantize` with its defaults, beside ONNX Runtime and its own `quantize_dynamic`."""

import logging
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import opweld
from benchmarks.workloads import exported, from_hub, image, minilm, wheel_files
from opweld.cli.engines import onnx_runtime
from opweld.cli.timing import alternate
from opweld.quantisation.deviation import deviation

LEAST_COSINE = 0.995
_PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "motorcycle_left", "rocket", "camera")


def vit():
    def network():
        import transformers

        return transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")

    return exported("vit-base", network, image, [0])


def photographs(mean=0.5, deviation=0.5):
    from PIL import Image, ImageOps

    folder, calls = wheel_files("scikit-image==0.25.2", "skimage/data/*.[pj][np]g"), []
    for name in _PHOTOGRAPHS:
        (path,) = folder.rglob(f"{name}.*")
        pixels = np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), (224, 224))) / 255
        planes = ((pixels - mean) / deviation).transpose(2, 0, 1)
        calls.append({"pixel_values": planes[None].astype(np.float32, order="C")})
    return calls


def passages(length=128):
    """Of English, from the documentation that comes with Python."""
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(from_hub("Xenova/all-MiniLM-L6-v2", "tokenizer.json")))
    tokenizer.enable_truncation(length)
    texts = [topics[name] for name in ("objects", "naming", "exceptions", "types", "import", "for")]
    return [
        {
            "input_ids": np.array([each.ids]),
            "attention_mask": np.array([each.attention_mask]),
            "token_type_ids": np.array([each.type_ids]),
        }
        for each in tokenizer.encode_batch(texts)
    ]


def _quantize_dynamic(source, output):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(source)
    del model.graph.value_info[:]  # which it contradicts when it transposes a Gemm's weights
    logging.disable(logging.WARNING)
    quantize_dynamic(model, output)
    logging.disable(logging.NOTSET)


def _least_cosine(engine, calls, exact):
    return min(deviation([engine(x)[0]], [y]).cosine for x, y in zip(calls, exact, strict=True))


def quantizer(threads, rounds):
    right = True
    print(f"{'':14}{'quantised by':14}{'run by':14}{'MB':>6}{'time':>16}  ratio  least cosine")
    for name, source, calls in (
        ("MiniLM 1x128", minilm(), passages()),
        ("ViT-base", vit(), photographs()),
    ):
        exact = [outputs[0] for outputs in map(onnx_runtime(source, threads), calls)]
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs = Path(folder, "ours.onnx"), Path(folder, "theirs.onnx")
            opweld.quantize(source, ours)
            _quantize_dynamic(source, theirs)
            model, peer = opweld.load(ours, threads), ("ONNX Runtime", "ONNX Runtime")
            engines = {
                ("opweld", "opweld"): lambda feeds, model=model: list(model.run(feeds).values()),
                ("opweld", "ONNX Runtime"): onnx_runtime(ours, threads),
                peer: onnx_runtime(theirs, threads),
            }
            times = alternate({key: partial(f, calls[0]) for key, f in engines.items()}, rounds)
            for key, engine in engines.items():
                size = (theirs if key == peer else ours).stat().st_size / 1e6
                ratio = times[peer].median / times[key].median
                cosine = _least_cosine(engine, calls, exact)
                figures = f"{size:6.1f}{times[key]!s:>16}  {ratio:.2f}x  {cosine:.5f}"
                print(f"{name:14}{key[0]:14}{key[1]:14}{figures}", flush=True)
                right &= key == peer or cosine >= LEAST_COSINE
    return right
