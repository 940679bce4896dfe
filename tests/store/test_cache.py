"""The disk cache saves compiling, and never gives a stale or damaged program."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import opweld
from opweld import ops
from opweld.backend import caches, cpu
from opweld.cli.commands import app
from opweld.model import loader
from opweld.ops import programs
from opweld.store import build, cache_folder, hashing
from opweld.store import cache as entries
from tests.support.harness import onnx_model
from tests.support.processes import Child, as_another_user
from tests.support.systems import needs_fork, needs_links, needs_modes

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
SCALE = "(float[n] x) => (float[n] y) { y = Mul(x, w) }"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def save(folder, factor, external=False, size=500):
    (folder / "weights").unlink(missing_ok=True)
    model = onnx_model(SCALE, w=np.full(size, factor, np.float32))
    onnx.save(model, folder / "m.onnx", save_as_external_data=external, location="weights")
    return folder / "m.onnx"


def factor_of(path, size=500, **options):
    (factor,) = np.unique(opweld.load(path, **options).run({"x": np.ones(size, np.float32)})["y"])
    return factor


def test_a_second_load_compiles_nothing(tmp_path, compiles):
    path = save(tmp_path, 2)
    assert factor_of(path) == 2 and compiles
    compiles.clear()
    assert factor_of(path) == 2 and not compiles


def test_a_warm_start_imports_neither_onnx_nor_the_compiler(tmp_path):
    path = save(tmp_path, 3, external=True)
    factor_of(path)
    script = f"""
import sys, opweld
assert not {{"numpy", "llvmlite"}} & set(sys.modules)
print(opweld.load({str(path)!r}).run({{"x": [1] * 500}})["y"][0])
unwanted = "onnx ml_dtypes rich llvmlite.binding opweld.ir opweld.dsl opweld.compiler"
print({{*unwanted.split()}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3.0\nset()\n"


def test_a_cold_start_imports_neither_onnx_nor_ml_dtypes(tmp_path):
    script = f"""
import sys, opweld
print(opweld.load({str(save(tmp_path, 3))!r}).run({{"x": [1] * 500}})["y"][0])
print({{"onnx", "ml_dtypes"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3.0\nset()\n"


@pytest.mark.parametrize("external", [False, True])
def test_new_weights_are_noticed(tmp_path, external):
    assert [factor_of(save(tmp_path, factor, external)) for factor in (2, 3, 2)] == [2, 3, 2]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-200] + bytes(200),
        lambda data: data[:12] + b"\xff" + data[13:],
    ],
)
def test_a_damaged_entry_is_rebuilt(tmp_path, cache, damage):
    path = save(tmp_path, 2)
    factor_of(path)
    (image,) = cache.glob("*.image")
    image.write_bytes(damage(image.read_bytes()))
    assert factor_of(path) == 2


def test_an_unusable_cache_costs_only_time(tmp_path, cache):
    cache.write_text("a file, not a folder")
    assert factor_of(save(tmp_path, 2)) == 2


def test_the_key_has_all_that_decides_the_code(tmp_path, cache, monkeypatch):
    path, identity = save(tmp_path, 2), build.compiler_identity
    assert factor_of(path) == factor_of(path, threads=3) == factor_of(path, optimise=False) == 2
    changes = [
        (opweld, "__version__", "99"),
        (build, "llvm_version", lambda: (99, 0)),
        (cpu, "fingerprint", lambda: "another"),
        (caches, "bytes_per_core", lambda: {1: 12345}),
    ]
    monkeypatch.setattr(build, "compiler_identity", identity.__wrapped__)
    for change in changes:
        with monkeypatch.context() as changed:
            changed.setattr(*change)
            assert factor_of(path) == 2
    assert len(list(cache.glob("*.image"))) == 2 + len(changes)


def test_an_edit_to_any_source_file_changes_the_key(tmp_path, monkeypatch):
    root = Path(opweld.__file__).parent
    sources = [path.read_bytes() for path in root.rglob("*.py")]
    assert sorted(build._sources(str(root))) == sorted(sources)
    monkeypatch.setattr(build, "compiler_identity", build.compiler_identity.__wrapped__)
    monkeypatch.setattr(build, "_sources", lambda folder: sources)
    keys = {entries.ModelEntry(b"model", ()).listing}
    for i in range(len(sources)):
        sources[i] += b"#"
        keys.add(entries.ModelEntry(b"model", ()).listing)
    assert len(keys) == len(sources) + 1 > 300


def test_one_entry_cannot_pass_for_another(tmp_path, cache):
    assert [factor_of(save(tmp_path, factor)) for factor in (2, 3)] == [2, 3]
    first, second = cache.glob("*.image")
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0]), first.write_bytes(contents[1])
    assert [factor_of(save(tmp_path, factor)) for factor in (2, 3)] == [2, 3]


@pytest.mark.parametrize("garbage", [b"", b"\xff\0\xfe", b"m.onnx", b"0 0"])
def test_damage_to_every_file_is_repaired(tmp_path, cache, compiles, monkeypatch, garbage):
    monkeypatch.setattr(hashing, "_WORTH_REMEMBERING", 0)
    path = save(tmp_path, 2, external=True)
    factor_of(path)
    assert {each.suffix for each in cache.iterdir()} - {".object"} == {".image", ".files", ".hash"}
    for each in cache.iterdir():
        each.write_bytes(garbage)
    assert factor_of(path) == 2
    compiles.clear()
    assert factor_of(path) == 2 and not compiles


@needs_links
def test_a_model_that_is_swapped_during_its_compile_is_not_stored(tmp_path, monkeypatch):
    old, new = (save(tmp_path, factor).rename(tmp_path / str(factor)) for factor in (2, 3))
    (link := tmp_path / "m.onnx").symlink_to(old)
    compiled = loader.compiled

    def swapping(*arguments):
        link.unlink(), link.symlink_to(new)
        return compiled(*arguments)

    with monkeypatch.context() as changed:
        changed.setattr(loader, "compiled", swapping)
        assert factor_of(link) == 3
    link.unlink(), link.symlink_to(old)
    assert factor_of(link) == 2


def test_a_full_disk_costs_only_time(tmp_path, cache):
    def with_little_room():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        return factor_of(path)

    path = save(tmp_path, 2)
    assert Child(with_little_room).result() == 2
    assert not [each for each in cache.iterdir() if each.suffix not in (".hash", ".object")]


@needs_modes
def test_a_read_only_cache_is_still_read(tmp_path, open_folder, compiles, monkeypatch):
    def use():
        factors = [factor_of(first)]
        cache_folder.location().chmod(0o500)
        compiles.clear()
        factors += [factor_of(first), len(compiles), factor_of(second)]
        cache_folder.location().chmod(0o700)
        return factors

    first, second = (save(tmp_path, factor).read_bytes() for factor in (2, 3))
    factor_of(first)  # which imports all that the other user might not be able to read
    open_folder.chmod(0o777)
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(open_folder / "cache"))
    assert as_another_user(use) == [2, 2, 0, 3]
    assert len(list(open_folder.glob("cache/*.image"))) == 1


@needs_modes
def test_it_is_private_even_in_a_folder_that_all_can_write_to(tmp_path, cache, compiles):
    path = save(tmp_path, 2)
    factor_of(path)
    assert not any(each.stat().st_mode & 0o077 for each in (cache, *cache.iterdir()))
    cache.chmod(0o777)
    compiles.clear()
    assert factor_of(path) == 2 and compiles  # anyone could have put that entry there
    own = cache / f"user-{os.geteuid()}"
    assert own.stat().st_mode & 0o777 == 0o700 and list(own.glob("*.image"))
    own.chmod(0o777)
    compiles.clear()
    with pytest.warns(UserWarning, match="other users can write"):
        assert factor_of(path) == 2 and compiles


def test_the_least_recently_used_is_evicted(tmp_path, cache, compiles, monkeypatch):
    def is_cached(factor):
        compiles.clear()
        time.sleep(0.02)  # a tick of the file system's clock
        assert factor_of(save(tmp_path, factor, size=250_000), 250_000) == factor
        assert sum(each.stat().st_size for each in cache.iterdir()) <= 2_500_000
        return not compiles

    monkeypatch.setenv("OPWELD_CACHE_SIZE", "2.5M")
    assert list(map(is_cached, (2, 3, 2, 4, 2, 3))) == [False, False, True, False, True, False]
    assert factor_of(save(tmp_path, 5, size=10**6), 10**6) == 5  # too large to displace the others
    assert is_cached(3)
    monkeypatch.setenv("OPWELD_CACHE_SIZE", "lots")
    with pytest.raises(opweld.Error, match=r"OPWELD_CACHE_SIZE must be a size .* not 'lots'"):
        factor_of(save(tmp_path, 6))


def test_the_command_clears_only_what_is_opwelds(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(programs.PROGRAMS, "_programs", {})
    monkeypatch.setattr(ops.neg, "_plans", {})
    model, x = opweld.load(save(tmp_path, 2)), np.ones(500, np.float32)
    ops.neg(x)
    (cache / "holiday.image").write_text("a user's")
    shown = CliRunner().invoke(app, ["cache"]).output
    assert str(cache) in shown and "1 of models, 1 of operators" in shown and "10.0 GB" in shown
    assert "freed" in CliRunner().invoke(app, ["cache", "clear"]).output
    assert [each.name for each in cache.rglob("*") if each.is_file()] == ["holiday.image"]
    assert model.run({"x": x})["y"][0] == 2


@needs_fork
def test_a_writer_may_be_killed_at_any_moment(tmp_path, cache, exhaustive, monkeypatch):
    def announced(*arguments):
        began = time.perf_counter()
        os.write(writing, b".")
        original(*arguments)
        durations.append(time.perf_counter() - began)

    (reading, writing), original, durations = os.pipe(), entries.ModelEntry.save, []
    random, size, wanted, inside = np.random.default_rng(0), 10**6, 100 if exhaustive else 6, 0
    monkeypatch.setattr(entries.ModelEntry, "save", announced)
    monkeypatch.setattr(cache_folder, "_REUSE_FACTOR", 0)  # or a slow machine puts trimming off
    factor_of(save(tmp_path, 1, external=True, size=size), size)
    os.read(reading, 1)
    for factor in range(2, 30 * wanted):
        path = save(tmp_path, factor, external=True, size=size)
        child = Child(lambda: opweld.load(path) and signal.pause())  # noqa: B023
        os.read(reading, 1)
        time.sleep(random.uniform(0, np.median(durations)))
        child.kill()
        assert child.process.exitcode == -signal.SIGKILL
        count = len(durations)
        assert factor_of(path, size) == factor_of(path, size) == factor
        assert len(durations) <= count + 1  # the second load found a whole entry
        if len(durations) > count:
            inside += os.read(reading, 1) == b"."
        if inside == wanted:
            break
    drafts = list(cache.glob("*.partial"))
    print(f"{factor - 1} kills, {inside} before the entry was whole, {len(drafts)} in mid-file")
    assert inside == wanted
    for draft in drafts:
        os.utime(draft, (0, 0))
    factor_of(save(tmp_path, 1))
    assert not list(cache.glob("*.partial"))


@needs_fork
@pytest.mark.parametrize("limit", ["1G", "2.5M"], ids=["roomy", "evicting"])
def test_eight_processes_fill_one_cache(tmp_path, cache, exhaustive, monkeypatch, limit):
    def load_all(seed):
        order = np.random.default_rng(seed).integers(len(paths), size=100 if exhaustive else 6)
        return all(factor_of(paths[i], size) == i + 2 for i in (0, *order))

    paths, size = [], 250_000
    for factor in range(2, 12 if exhaustive else 6):
        (tmp_path / str(factor)).mkdir()
        paths.append(save(tmp_path / str(factor), factor, external=factor % 2, size=size))
    factor_of(save(tmp_path, 2, size=size), size)  # so that the children need not import
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(cache / "new"))
    monkeypatch.setenv("OPWELD_CACHE_SIZE", limit)
    children = [Child(load_all, seed) for seed in range(8)]
    assert [child.result() for child in children] == [True] * 8
    assert sum(file.size for file in cache_folder.files()) <= cache_folder.limit()
    assert not list(cache.glob("new/*.partial"))


def test_a_slow_listing_is_repeated_only_when_room_runs_out(tmp_path, monkeypatch):
    listings = []
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("OPWELD_CACHE_SIZE", "1M")
    monkeypatch.setattr(cache_folder, "_REUSE_FACTOR", 1e6)
    monkeypatch.setattr(cache_folder, "files", lambda: listings.append(time.sleep(0.06)) or [])
    for size in (1000, 1000, 1000, 10**6):
        cache_folder.trim_after_write(size)
    assert len(listings) == 2
