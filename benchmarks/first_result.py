"""A process that says when it had its first result: `ENGINE THREADS MODEL INPUTS.npz`.

With `page` for the model, it reads a picture with rapidocr, and then times that again.
"""

import sys
import time


def model(engine, threads, path, inputs):
    import numpy as np

    feeds = dict(np.load(inputs))
    if engine == "opweld":
        import opweld

        opweld.load(path, threads).run(feeds)
    else:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        onnxruntime.InferenceSession(path, options).run(None, feeds)


def page(engine, threads, picture):
    if engine == "opweld":
        from opweld import ort

        ort.install()
    from rapidocr import RapidOCR

    settings = {
        "EngineConfig.onnxruntime.intra_op_num_threads": threads,
        "Global.log_level": "error",
    }
    reader = RapidOCR(params=settings)
    return reader(picture).txts, lambda: reader(picture)


def _seconds(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def main(engine, threads, path, inputs):
    if path == "page":
        text, again = page(engine, int(threads), inputs)
    else:
        text, again = model(engine, int(threads), path, inputs), None
    figures = {"done": time.monotonic(), "text": text}

    import json  # only now, so that neither engine's time includes these
    import statistics

    from benchmarks.processes import resident

    figures["memory"] = resident("VmHWM")
    if again:
        figures["again"] = statistics.median(_seconds(again) for _ in range(3))
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
