"""Segmentation in three dimensions."""

import itertools

import torch
from torch import nn

_WIDTHS = (16, 32, 64, 128)


def _twice(inputs, outputs):
    layers = (
        (nn.Conv3d(n, outputs, 3, padding=1), nn.InstanceNorm3d(outputs), nn.LeakyReLU())
        for n in (inputs, outputs)
    )
    return nn.Sequential(*itertools.chain(*layers))


class UNet3d(nn.Module):
    def __init__(self):
        super().__init__()
        steps = list(itertools.pairwise(_WIDTHS))
        self.stem, self.head = _twice(1, _WIDTHS[0]), nn.Conv3d(_WIDTHS[0], 3, 1)
        self.down = nn.ModuleList(nn.Sequential(nn.MaxPool3d(2), _twice(*step)) for step in steps)
        self.spread = nn.ModuleList(nn.ConvTranspose3d(wide, n, 2, 2) for n, wide in steps[::-1])
        self.up = nn.ModuleList(_twice(wide, n) for n, wide in steps[::-1])

    def forward(self, x):
        x, skips = self.stem(x), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for spread, up in zip(self.spread, self.up, strict=True):
            x = up(torch.cat([spread(x), skips.pop()], 1))
        return self.head(x)
