"""Detection, segmentation and diffusion."""

import torch
import transformers
from torch import nn
from torch.nn import functional


class _Logits(nn.Module):
    def __init__(self, net, finish=lambda logits: logits):
        super().__init__()
        self.net, self.finish = net, finish

    def forward(self, x):
        return self.finish(self.net(x).logits)


def rt_detr():
    backbone = transformers.RTDetrResNetConfig(
        depths=[2, 2, 2, 2],
        hidden_sizes=[64, 128, 256, 512],
        layer_type="basic",
        out_indices=[2, 3, 4],
    )
    config = transformers.RTDetrConfig(
        backbone_config=backbone,
        encoder_in_channels=[128, 256, 512],
        hidden_expansion=0.5,
        decoder_layers=3,
        num_labels=80,
        freeze_backbone_batch_norms=False,
    )
    # Queries with nearly equal scores may change places, so take each class's best.
    return _Logits(transformers.RTDetrForObjectDetection(config), lambda logits: logits.amax(1))


def segformer():
    config = transformers.SegformerConfig(num_labels=150)
    return _Logits(transformers.SegformerForSemanticSegmentation(config))


def deeplab():
    config = transformers.MobileNetV2Config(output_stride=16, num_labels=21)
    return _Logits(transformers.MobileNetV2ForSemanticSegmentation(config))


def _conv(inputs, outputs, window=1, stride=1):
    conv = nn.Conv2d(inputs, outputs, window, stride, window // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


def _doubled(x):
    return functional.interpolate(x, scale_factor=2)


class _CrossStage(nn.Module):
    def __init__(self, inputs, outputs, depth=1, adds=False):
        super().__init__()
        half, self.adds = outputs // 2, adds
        self.first, self.last = _conv(inputs, outputs), _conv((2 + depth) * half, outputs)
        self.pairs = nn.ModuleList(
            nn.Sequential(_conv(half, half, 3), _conv(half, half, 3)) for _ in range(depth)
        )

    def forward(self, x):
        parts = list(self.first(x).chunk(2, 1))
        for pair in self.pairs:
            parts.append(parts[-1] + pair(parts[-1]) if self.adds else pair(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Yolo(nn.Module):
    """YOLOv8's smallest size, up to its boxes' sides and its classes' scores."""

    def __init__(self):
        super().__init__()
        self.stem = _conv(3, 16, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_conv(n // 2, n, 3, 2), _CrossStage(n, n, depth, adds=True))
            for n, depth in ((32, 1), (64, 2), (128, 2), (256, 1))
        )
        self.squeeze, self.widen = _conv(256, 128), _conv(512, 256)
        self.up = nn.ModuleList([_CrossStage(384, 128), _CrossStage(192, 64)])
        self.halve = nn.ModuleList([_conv(64, 64, 3, 2), _conv(128, 128, 3, 2)])
        self.down = nn.ModuleList([_CrossStage(192, 128), _CrossStage(384, 256)])
        self.sides, self.scores = (
            nn.ModuleList(
                nn.Sequential(
                    _conv(n, width, 3), _conv(width, width, 3), nn.Conv2d(width, width, 1)
                )
                for n in (64, 128, 256)
            )
            for width in (64, 80)
        )

    def forward(self, x):
        levels = [self.stem(x)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        pyramid = [self.squeeze(levels[4])]
        for _ in range(3):
            pyramid.append(functional.max_pool2d(pyramid[-1], 5, 1, 2))
        coarse = self.widen(torch.cat(pyramid, 1))
        middle = self.up[0](torch.cat([_doubled(coarse), levels[3]], 1))
        maps = [self.up[1](torch.cat([_doubled(middle), levels[2]], 1))]
        for halve, down, beside in zip(self.halve, self.down, (middle, coarse), strict=True):
            maps.append(down(torch.cat([halve(maps[-1]), beside], 1)))
        sides, scores = (
            torch.cat([head(each).flatten(2) for head, each in zip(heads, maps, strict=True)], 2)
            for heads in (self.sides, self.scores)
        )
        bins = sides.unflatten(1, (4, 16)).softmax(2)
        return torch.cat([(bins * torch.arange(16.0)[:, None]).sum(2), scores.sigmoid()], 1)


class _TimedBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(32, n), nn.SiLU(), nn.Conv2d(n, outputs, 3, padding=1))
            for n in (inputs, outputs)
        )
        self.time = nn.Linear(512, outputs)
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()
        self.attends = outputs > 128
        if self.attends:
            self.norm, self.mix = nn.GroupNorm(32, outputs), nn.Linear(outputs, outputs)
            self.qkv = nn.ModuleList(nn.Linear(outputs, outputs) for _ in range(3))

    def forward(self, x, time):
        x = self.skip(x) + self.second(self.first(x) + self.time(time)[..., None, None])
        if not self.attends:
            return x
        tokens = self.norm(x).flatten(2).mT
        heads = (part(tokens).unflatten(2, (-1, 64)).transpose(1, 2) for part in self.qkv)
        attended = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return x + self.mix(attended).mT.reshape(x.shape)


class Denoiser(nn.Module):
    """A latent diffusion model's U-Net, with attention at the two lower resolutions."""

    def __init__(self):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(128, 512), nn.SiLU(), nn.Linear(512, 512), nn.SiLU())
        self.stem = nn.Conv2d(4, 128, 3, padding=1)
        self.down = nn.ModuleList([_TimedBlock(128, 128), _TimedBlock(128, 256)])
        self.halve = nn.ModuleList(nn.Conv2d(n, n, 3, 2, 1) for n in (128, 256))
        self.middle = nn.ModuleList([_TimedBlock(256, 384), _TimedBlock(384, 384)])
        self.smooth = nn.ModuleList(nn.Conv2d(n, n, 3, padding=1) for n in (384, 256))
        self.up = nn.ModuleList([_TimedBlock(640, 256), _TimedBlock(384, 128)])
        self.head = nn.Sequential(nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 4, 3, padding=1))

    def forward(self, x, step):
        angles = step[:, None] * 10_000 ** -(torch.arange(64) / 64)
        time, x, skips = self.time(torch.cat([angles.sin(), angles.cos()], 1)), self.stem(x), []
        for block, halve in zip(self.down, self.halve, strict=True):
            skips.append(block(x, time))
            x = halve(skips[-1])
        for block in self.middle:
            x = block(x, time)
        for block, smooth in zip(self.up, self.smooth, strict=True):
            x = block(torch.cat([smooth(_doubled(x)), skips.pop()], 1), time)
        return self.head(x)
