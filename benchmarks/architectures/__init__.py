"""Twelve architectures from different fields, with random weights. Never tune on `UNSEEN`."""

import importlib
from functools import partial

import numpy as np

from benchmarks.workloads import Workload, exported, noise


def _ids(high, *shape, seed=0):
    return np.random.default_rng(seed).integers(0, high, shape)


def _workload(name, network, inputs, varying=(0,)):
    def built():
        import torch

        module, _, builder = network.partition(".")
        torch.manual_seed(0)
        net = getattr(importlib.import_module(f"{__name__}.{module}"), builder)()
        for layer in net.eval().modules():  # so that activations neither vanish nor explode
            if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
                layer.train().momentum = 1
        with torch.no_grad():
            net(*(torch.from_numpy(np.concatenate([x, x[::-1] // 2])) for x in inputs().values()))
        return net

    return Workload(name, partial(exported, name.split()[0], built, inputs, varying), inputs)


def _picture(*shape):
    return lambda: {"x": noise(1, *shape)}


def _edges():
    ends = {"sources": _ids(20_000, 200_000), "targets": _ids(20_000, 200_000, seed=1)}
    return {"x": noise(20_000, 128), **ends}


TUNED = [
    _workload("RT-DETR-R18 640", "vision.rt_detr", _picture(3, 640, 640)),
    _workload("SegFormer-B0 512", "vision.segformer", _picture(3, 512, 512)),
    _workload("3D-U-Net 64", "volumes.UNet3d", _picture(1, 64, 64, 64)),
    _workload("BiLSTM tagger 1x100", "sequences.Tagger", lambda: {"ids": _ids(30_000, 1, 100)}),
    _workload("GraphSAGE 20,000", "graphs.GraphSage", _edges),
    _workload(
        "Diffusion U-Net 32",
        "vision.Denoiser",
        lambda: {"x": noise(1, 4, 32, 32), "step": np.array([500], np.float32)},
    ),
]

UNSEEN = [
    _workload("YOLOv8n 640", "vision.Yolo", _picture(3, 640, 640)),
    _workload("DeepLabV3 513", "vision.deeplab", _picture(3, 513, 513)),
    _workload("Conformer-S 10 s", "sequences.Conformer", _picture(1000, 80)),
    _workload("NSNet2 2 s", "sequences.NoiseSuppressor", _picture(200, 161)),
    _workload("DGCNN 1,024", "graphs.Dgcnn", _picture(3, 1024)),
    _workload(
        "Two-tower 50,000",
        "sequences.Retriever",
        lambda: {"history": _ids(100_000, 1, 50), "items": noise(50_000, 128)},
    ),
]
