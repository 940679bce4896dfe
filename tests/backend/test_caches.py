"""Cache sizes come from the CPU, and never change a result."""

from dataclasses import replace

import numpy as np
import pytest

from opweld import opset
from opweld.backend.caches import bytes_per_core
from opweld.backend.target import host
from tests.support.harness import Compiled


def cpu_with(folder, siblings, *caches):
    (folder / "topology").mkdir()
    (folder / "topology/thread_siblings").write_text(f"{siblings}\n")
    for i, fields in enumerate(caches):
        (cache := folder / f"cache/index{i}").mkdir(parents=True)
        for name, text in zip(("level", "type", "size", "shared_cpu_map"), fields, strict=False):
            (cache / name).write_text(f"{text}\n")
    return folder


def test_threads_of_one_core_share_its_caches(tmp_path):
    both = "00000001,00000001"
    caches = [(1, "Data", "48K", both), (1, "Instruction", "32K", both)]
    caches += [(2, "Unified", "2048K", both), (3, "Unified", "61440K", "ffffffff,ffffffff")]
    assert bytes_per_core(cpu_with(tmp_path, both, *caches)) == {1: 48 << 10, 2: 2 << 20}


def test_a_cluster_divides_its_cache(tmp_path):
    assert bytes_per_core(cpu_with(tmp_path, 1, (2, "Unified", "2048K", "f"))) == {2: 512 << 10}


def test_what_is_missing_or_absurd_is_left_out(tmp_path):
    assert bytes_per_core(tmp_path) == {}
    assert bytes_per_core(cpu_with(tmp_path, 1, (1, "Data"), (2, "Unified", "0K", 1))) == {}


def layers(x, w, taps, pointwise):
    same = {"strides": (1, 1), "dilations": (1, 1), "before": (1, 1), "after": (1, 1)}
    x = opset.conv(opset.relu(opset.conv(x, w, groups=1, **same)), taps, groups=96, **same)
    return opset.conv(x, pointwise, groups=1, **same | {"before": (0, 0), "after": (0, 0)})


@pytest.mark.parametrize(("l1", "l2"), [(16 << 10, 128 << 10), (128 << 10, 4 << 20)])
def test_results_do_not_depend_on_cache_sizes(l1, l2):
    types = "f32[1,200,40,40]", "f32[96,200,3,3]", "f32[96,1,3,3]", "f32[130,96,1,1]"
    other = replace(host(), tiling=replace(host().tiling, l1_bytes=l1, l2_bytes=l2))
    usual, changed = (Compiled(layers, *types, target=each) for each in (host(), other))
    inputs = usual.inputs()
    np.testing.assert_array_equal(changed(*inputs), usual(*inputs))
