"""Five models of other architectures, which show whether gains carry over. Never tune on them."""

from functools import partial

import numpy as np

from benchmarks.workloads import Workload, exported, noise


def _ids(*shape):
    return np.random.default_rng(0).integers(5, 20000, shape)


def _held_out(name, repository, kind, inputs, varying, part=lambda net: net, **options):
    def network():
        import torch
        import transformers

        class FirstOutput(torch.nn.Module):
            def __init__(self):
                super().__init__()
                load = getattr(transformers, kind).from_pretrained
                self.net = part(load(repository, attn_implementation="eager"))  # SDPA fails T5

            def forward(self, *tensors):
                return self.net(**dict(zip(inputs(), tensors, strict=True)), **options)[0]

        return FirstOutput()

    return Workload(name, partial(exported, name.split()[0], network, inputs, varying), inputs)


HELD_OUT = [
    _held_out(
        "DINOv2-small",
        "facebook/dinov2-small",
        "AutoModel",
        lambda: {"pixel_values": noise(1, 3, 224, 224)},
        [0],
    ),
    _held_out(
        "distilgpt2 1x32",
        "distilbert/distilgpt2",
        "AutoModelForCausalLM",
        lambda: {"input_ids": _ids(1, 32)},
        [0, 1],
        use_cache=False,
    ),
    _held_out(
        "T5-small 1x64, 16",
        "google-t5/t5-small",
        "AutoModelForSeq2SeqLM",
        lambda: {"input_ids": _ids(1, 64), "decoder_input_ids": _ids(1, 16)},
        [0, 1],
        use_cache=False,
    ),
    _held_out(
        "Whisper-tiny encoder",
        "openai/whisper-tiny",
        "AutoModel",
        lambda: {"input_features": noise(1, 80, 3000)},
        [0],
        lambda net: net.encoder,
    ),
    _held_out(
        "wav2vec2-base 2 s",
        "facebook/wav2vec2-base-960h",
        "AutoModelForCTC",
        lambda: {"input_values": noise(1, 32000)},
        [0, 1],
    ),
]
