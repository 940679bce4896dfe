"""Times PaddleOCR's models beside Paddle Inference, with oneDNN and without."""

import argparse
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import opweld
from benchmarks.paddle_models import PUBLISHED, pictures, with_weights
from opweld.backend.target import host
from opweld.cli.engines import difference, onnx_runtime
from opweld.cli.timing import alternate

TOLERANCE = 1e-4
PLAIN, ONEDNN, CONVERTED = "Paddle", "Paddle, oneDNN", "ONNX Runtime"


def paddle_inference(folder, threads, *, onednn, optimise=True):
    from paddle import inference

    (graph,) = [*folder.glob("*.json"), *folder.glob("*.pdmodel")]
    weights = graph.with_suffix(".pdiparams")
    config = inference.Config(str(graph), str(weights) if weights.exists() else "")
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(threads)
    config.switch_ir_optim(optimise)
    config.enable_mkldnn() if onednn else config.disable_mkldnn()
    predictor = inference.create_predictor(config)
    outputs = [predictor.get_output_handle(name) for name in predictor.get_output_names()]

    def run(feeds):
        for name, array in feeds.items():
            predictor.get_input_handle(name).copy_from_cpu(array)
        predictor.run()
        return [output.copy_to_cpu() for output in outputs]

    return run


def _calls(folder, feeds, threads):
    opweld.optimize(folder, folder / "converted.onnx")
    calls = {
        "opweld": partial(opweld.load(folder, threads).run, feeds),
        PLAIN: partial(paddle_inference(folder, threads, onednn=False), feeds),
        CONVERTED: partial(onnx_runtime(folder / "converted.onnx", threads), feeds),
    }
    try:
        with_onednn = partial(paddle_inference(folder, threads, onednn=True), feeds)
        with_onednn()
    except (NotImplementedError, RuntimeError, ValueError) as error:
        print(f"{folder.name} fails with oneDNN: {error}", file=sys.stderr)
        return calls
    return calls | {ONEDNN: with_onednn}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paddle", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help=f"any of {', '.join(PUBLISHED)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()

    print(f"{host().cpu}, {host().tiling.name}, {options.threads} threads, {options.rounds} rounds")
    engines, ratios, errors = ("opweld", PLAIN, ONEDNN, CONVERTED), [], []
    print(f"{'':28}", *(f"{name:>16}" for name in engines), "  ratio    error")
    for published in options.folders:
        model = PUBLISHED[published.name]
        with tempfile.TemporaryDirectory() as scratch:
            folder = with_weights(published, Path(scratch, published.name))
            calls = _calls(folder, pictures(*model.usual), options.threads)
        errors.append(difference(list(calls["opweld"]().values()), calls[PLAIN]()))
        times = alternate(calls, options.rounds)
        faster = min(times[mode].median for mode in (PLAIN, ONEDNN) if mode in times)
        ratios.append(faster / times["opweld"].median)
        columns = (f"{times.get(name, 'fails')!s:>16}" for name in engines)
        print(f"{model.title:28}", *columns, f"{ratios[-1]:6.2f}x  {errors[-1]:.1e}", flush=True)
    mean = statistics.geometric_mean(ratios)
    print(f"against Paddle's faster mode: geometric mean {mean:.2f}x, least {min(ratios):.2f}x")
    if max(errors) > TOLERANCE:
        sys.exit(f"an output differs by more than {TOLERANCE} of its largest value")


if __name__ == "__main__":
    main()
