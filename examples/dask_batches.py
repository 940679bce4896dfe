"""Batch inference on a Dask cluster: `python dask_batches.py MODEL ROWS.npy OUT.npz`.

For many machines, give `Client` the address of their scheduler in place of the local cluster.
"""

import sys

import numpy as np
from distributed import Client, LocalCluster

import opweld

BATCH = 128


def infer(model, rows):
    return model.run({model.inputs[0].name: rows})


def main(path, inputs, output):
    model, rows = opweld.load(path, threads=1), np.load(inputs)  # Dask supplies the parallelism
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    )
    with cluster, Client(cluster) as client:
        shared = client.scatter(model, broadcast=True, hash=False)  # each worker unpickles it once
        batches = (rows[start : start + BATCH] for start in range(0, len(rows), BATCH))
        results = client.gather([client.submit(infer, shared, batch) for batch in batches])
    np.savez(output, **{name: np.concatenate([y[name] for y in results]) for name in results[0]})


if __name__ == "__main__":
    main(*sys.argv[1:])
