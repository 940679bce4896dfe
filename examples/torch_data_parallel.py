"""Trains in two processes with DistributedDataParallel, over gloo on the loopback interface.

Each takes half of every batch, and both end with the weights that one eager process gets.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch
from torch import distributed, nn

RANKS = 2


def trained(wrap, share=slice(None)):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 4))
    call, optimiser = wrap(net), torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    for x in torch.randn(20, 16, 32):
        optimiser.zero_grad()
        nn.functional.cross_entropy(call(x[share]), x[share, :4].argmax(-1)).backward()
        optimiser.step()
    return net.state_dict()


def parallel_and_compiled(net):
    parallel = nn.parallel.DistributedDataParallel(net)
    return torch.compile(parallel, backend="opweld", options={"fallback": False})


def worker(rank, meeting_place):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", meeting_place, rank=rank, world_size=RANKS)
    ours = trained(parallel_and_compiled, slice(rank, None, RANKS))
    distributed.destroy_process_group()
    torch.testing.assert_close(ours, trained(lambda net: net))
    print(f"rank {rank} has the weights of one process")


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (Path(folder, "store").as_uri(),), RANKS)
