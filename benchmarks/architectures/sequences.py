"""Speech, recurrent networks and retrieval."""

import torch
from torch import nn
from torch.nn import functional


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(30_000, 128), nn.Linear(512, 17)
        self.lstm = nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)

    def forward(self, ids):
        return self.head(self.lstm(self.embed(ids))[0]).log_softmax(2)


class NoiseSuppressor(nn.Module):
    """NSNet2: a gain for each frequency of each frame."""

    def __init__(self):
        super().__init__()
        self.first, self.gru = nn.Linear(161, 400), nn.GRU(400, 400, 2, batch_first=True)
        hidden = (nn.Linear(400, 600), nn.ReLU(), nn.Linear(600, 600), nn.ReLU())
        self.gains = nn.Sequential(*hidden, nn.Linear(600, 161), nn.Sigmoid())

    def forward(self, x):
        return self.gains(self.gru(self.first(x).relu())[0])


class _ConformerLayer(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.before, self.after = (
            nn.Sequential(nn.LayerNorm(n), nn.Linear(n, 4 * n), nn.SiLU(), nn.Linear(4 * n, n))
            for _ in range(2)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(n) for _ in range(3))
        self.qkv, self.mix = nn.ModuleList(nn.Linear(n, n) for _ in range(3)), nn.Linear(n, n)
        gate = (nn.Conv1d(n, 2 * n, 1), nn.GLU(1))
        filters = (nn.Conv1d(n, n, 31, padding=15, groups=n), nn.BatchNorm1d(n), nn.SiLU())
        self.local = nn.Sequential(*gate, *filters, nn.Conv1d(n, n, 1))

    def forward(self, x):
        x = x + self.before(x) / 2
        tokens = self.norms[0](x)
        heads = (part(tokens).unflatten(2, (4, -1)).transpose(1, 2) for part in self.qkv)
        x = x + self.mix(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        x = x + self.local(self.norms[1](x).mT).mT
        return self.norms[2](x + self.after(x) / 2)


class Conformer(nn.Module):
    """The paper's small encoder, with learned positions and a CTC head."""

    def __init__(self, n=144):
        super().__init__()
        halving = (nn.Conv2d(1, n, 3, 2), nn.ReLU(), nn.Conv2d(n, n, 3, 2), nn.ReLU())
        self.subsample, self.project = nn.Sequential(*halving), nn.Linear(19 * n, n)
        self.positions = nn.Parameter(torch.randn(1000, n))
        self.layers = nn.Sequential(*(_ConformerLayer(n) for _ in range(16)), nn.Linear(n, 1024))

    def forward(self, x):
        x = self.project(self.subsample(x[:, None]).transpose(1, 2).flatten(2))
        return self.layers(x + self.positions[: x.shape[1]]).log_softmax(2)


class Retriever(nn.Module):
    """Embeds a user's history, and gives the 100 best scores among the items of the call."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(100_000, 128)
        hidden = (nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU())
        self.tower = nn.Sequential(*hidden, nn.Linear(256, 128))

    def forward(self, history, items):
        user = functional.normalize(self.tower(self.embed(history).mean(1)))
        return tuple((user @ items.T).topk(100))
