"""Learns an embedding in which each point is nearest to the prototype of its class.

Every episode in a batch meets the same prototypes, which cdist broadcasts without expanding.
"""

import torch
from torch import nn

CLASSES = 20


class Prototypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 16))
        self.prototypes = nn.Parameter(torch.randn(CLASSES, 16))

    def forward(self, points, labels):
        closeness = -torch.cdist(self.embed(points), self.prototypes)
        accuracy = (closeness.argmax(-1) == labels).float().mean()
        return nn.functional.cross_entropy(closeness.mT, labels), accuracy


torch.manual_seed(0)
centres, net = torch.randn(CLASSES, 32), Prototypes()
compiled = torch.compile(net, backend="opweld", options={"fallback": False})
optimiser = torch.optim.Adam(net.parameters(), 0.01)
for step in range(101):
    labels = torch.randint(CLASSES, (8, 50))
    optimiser.zero_grad()
    loss, accuracy = compiled(centres[labels] + torch.randn(8, 50, 32), labels)
    loss.backward()
    optimiser.step()
    if step % 20 == 0:
        print(f"step {step}: loss {loss.item():.3f}, accuracy {accuracy:.0%}")
assert accuracy > 0.9
