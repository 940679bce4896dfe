"""Models in int8, as ONNX Runtime's quantiser writes them."""

import os
from functools import partial

from benchmarks.workloads import WORKLOADS, Workload, exported, image, noise, once, resnet


def mobilenet():
    """With random weights, and the statistics of one batch, so that activations do not vanish."""

    def network():
        import torch
        import transformers

        torch.manual_seed(0)
        config = transformers.MobileNetV2Config(num_labels=1000)
        net = transformers.MobileNetV2ForImageClassification(config)
        for layer in net.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1
                torch.nn.init.uniform_(layer.bias, 0, 2)
        with torch.no_grad():
            net.train()(torch.from_numpy(image(4)["pixel_values"]))
        return net

    return exported("mobilenetv2", network, image, [0])


def static_int8(model):
    """In the QDQ format, with unsigned activations and a scale for each channel of the weights."""

    def quantise(folder):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        from onnxruntime import quantization

        class Samples(quantization.CalibrationDataReader):
            left = iter({"pixel_values": noise(1, 3, 224, 224, seed=seed)} for seed in range(1, 5))

            def get_next(self):
                return next(self.left, None)

        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            path, folder / path.name, Samples(), per_channel=True, activation_type=unsigned
        )

    path = model()
    return once(f"{path.stem}-qdq", quantise) / path.name


INT8 = [
    *(workload for workload in WORKLOADS if workload.unquantised),
    Workload("ResNet-50 QDQ", partial(static_int8, resnet), image, resnet, is_large=True),
    Workload("MobileNetV2 QDQ", partial(static_int8, mobilenet), image, mobilenet),
]
