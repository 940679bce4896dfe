"""Unmodified programs that use onnxruntime: `python -m tests.support.clients ENGINE CLIENT FILE`.

The file holds the client's pickled arguments, and its outcome takes their place.
"""

import json
import pickle
import sys
import sysconfig
from importlib.resources import files
from pathlib import Path

import numpy as np

from benchmarks import workloads
from tests.support import ROOT

SENTENCES = ["The quick brown fox jumps over the lazy dog.", "Compile once, and run any shape."]
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def rapidocr():
    """A logo from Piper's wheel, and a page with a line upside down."""
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    page = Image.new("RGB", (900, 300), "white")
    for i, sentence in enumerate(SENTENCES):
        page = page.rotate(180)
        ImageDraw.Draw(page).text((30, 40), sentence, "black", ImageFont.load_default(36 - 6 * i))
    reader = RapidOCR()
    found = [reader(image) for image in (str(files("piper") / "img/ohf-library.png"), page)]
    return {
        "exact": [(each.txts, each.boxes.tolist()) for each in found],
        "close": [np.array(each.scores) for each in found],
    }


def magika():
    from magika import Magika

    paths = [
        Path(json.__file__),
        ROOT / "README.md",
        Path(sys.executable).resolve(),
    ]
    paths += [Path(str(files("piper") / "img/logo.png")), Path(sysconfig.get_config_h_filename())]
    results = Magika().identify_paths([path for path in paths if path.exists()])
    return {
        "exact": [str(each.output.label) for each in results],
        "close": [np.array([each.score for each in results])],
    }


def fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    for file in ("config", "tokenizer", "tokenizer_config", "special_tokens_map"):
        workloads.from_hub(name, f"{file}.json")
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    model = TextEmbedding(name, specific_model_path=str(workloads.minilm().parents[1]))
    return {"exact": [], "close": list(model.embed([*SENTENCES, "Short."]))}


def piper():
    from piper import PiperVoice, SynthesisConfig

    model, config = (
        workloads.from_hub("rhasspy/piper-voices", VOICE + end) for end in ("", ".json")
    )
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    chunks = list(PiperVoice.load(model, config).synthesize(" ".join(SENTENCES), without_noise))
    return {
        "exact": [len(chunk.audio_float_array) for chunk in chunks],
        "close": [chunk.audio_float_array for chunk in chunks],
    }


def silero(first, second):
    """On two sentences that Piper has spoken, with a pause between them."""
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    sound = np.concatenate([first, np.zeros(22050), second])
    sound = torch.tensor(
        np.interp(np.arange(0, len(sound), 22050 / 16000), np.arange(len(sound)), sound)
    ).float()
    model = load_silero_vad(onnx=True)
    return {
        "exact": get_speech_timestamps(sound, model),
        "close": [model.audio_forward(sound, 16000).numpy()],
    }


if __name__ == "__main__":
    engine, client, file = sys.argv[1:]
    if engine == "opweld":
        from opweld import ort

        ort.install()
    outcome = globals()[client](*pickle.loads(Path(file).read_bytes()))
    outcome["engine"] = sys.modules["onnxruntime"].InferenceSession.__module__.partition(".")[0]
    Path(file).write_bytes(pickle.dumps(outcome))
