"""Graphs and point clouds."""

import torch
from torch import nn


class GraphSage(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.others = (
            nn.ModuleList(nn.Linear(128, n) for n in (128, 128, 40)) for _ in range(2)
        )

    def forward(self, x, sources, targets):
        ones = torch.ones_like(targets, dtype=x.dtype)
        degree = torch.zeros_like(x[:, 0]).scatter_add(0, targets, ones).clamp(min=1)
        for own, others in zip(self.own, self.others, strict=True):
            messages = x[sources]
            total = torch.zeros_like(x).scatter_add(
                0, targets[:, None].expand_as(messages), messages
            )
            scores = own(x) + others(total / degree[:, None])
            x = scores.relu()
        return scores.log_softmax(1)


class Dgcnn(nn.Module):
    """Classifies a cloud. Each layer finds every point's 20 nearest neighbours anew."""

    def __init__(self):
        super().__init__()
        self.edges = nn.ModuleList(
            nn.Sequential(nn.Conv2d(2 * n, wide, 1), nn.BatchNorm2d(wide), nn.LeakyReLU(0.2))
            for n, wide in ((3, 64), (64, 64), (64, 128), (128, 256))
        )
        self.embed = nn.Sequential(nn.Conv1d(512, 1024, 1), nn.BatchNorm1d(1024), nn.LeakyReLU(0.2))
        self.head = nn.Sequential(nn.Linear(2048, 512), nn.LeakyReLU(0.2), nn.Linear(512, 40))

    def forward(self, x):
        features, clouds = [], torch.arange(x.shape[0])[:, None, None]
        for edge in self.edges:
            squares = (x * x).sum(1, keepdim=True)
            nearest = (2 * x.mT @ x - squares - squares.mT).topk(20).indices
            neighbours = x.mT[clouds, nearest]
            centres = x.mT[:, :, None].expand_as(neighbours)
            x = edge(torch.cat([neighbours - centres, centres], 3).permute(0, 3, 1, 2)).amax(3)
            features.append(x)
        x = self.embed(torch.cat(features, 1))
        return self.head(torch.cat([x.amax(2), x.mean(2)], 1))
