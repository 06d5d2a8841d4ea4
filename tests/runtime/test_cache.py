"""The cache may be damaged, shared, read-only or full. It is private, and bounded."""

import contextlib
import multiprocessing
import os
import resource
import tempfile
from pathlib import Path

import pytest
import torch

from support.targets import Target
from tritongrad.runtime import cache, toolchain

NOBODY = 65534
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONGRAD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    made, build = [], toolchain.Toolchain.build
    monkeypatch.setattr(toolchain.Toolchain, "build", lambda *a: made.append(a) or build(*a))
    return made


def check(name="cpu", scale=1.25):
    """Compiles a function anew, and returns it."""
    compiled = Target(name).compile(lambda x: x * scale)
    assert compiled(torch.ones(4)).tolist() == [scale] * 4
    return compiled


def in_children(*jobs):
    children = [multiprocessing.get_context("fork").Process(target=job) for job in jobs]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * len(jobs)


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


DAMAGE = {
    "emptied": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "one bit": lambda content: content[:99] + bytes([content[99] ^ 1]) + content[100:],
    "other code": lambda content: b"raise SystemExit",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt_and_harms_no_running_function(folder, builds, damage):
    running, _, before = check(), check(), contents(folder)
    assert sorted(path.suffix for path in before) == [".py", ".so"] and len(builds) == 1
    for path, content in before.items():
        path.write_bytes(DAMAGE[damage](content))
    assert running(torch.ones(4)).sum() == 5
    check()
    assert contents(folder) == before and len(builds) == 2


def test_one_library_cannot_stand_in_for_another(folder):
    check(scale=2), check(scale=3)
    first, second = folder.glob("*.so")
    first.replace(second)
    check(scale=2), check(scale=3)


def test_it_is_private_and_distrusts_what_others_could_have_written(folder, builds, monkeypatch):
    check(), check("triton", scale=1.625)
    assert all(path.stat().st_mode & 0o077 == 0 for path in (folder, *folder.iterdir()))
    kinds = b"def run", b"import", b"\x7fELF"  # source or a library, and so no pickle
    assert all(content.startswith(kinds) for content in contents(folder).values())
    next(folder.glob("*.so")).chmod(0o666)
    check()
    monkeypatch.setattr(os, "geteuid", lambda: NOBODY)
    check()
    assert len(builds) == 3


def test_the_least_recently_used_entries_go_and_no_other_file(folder, monkeypatch):
    monkeypatch.setattr(cache, "_LIMIT", 100_000)
    folder.mkdir()
    mine = {folder / name: b"mine" for name in ("a.py", f"{'0' * 32}.so", "tritongrad_notes.py")}
    for path, content in mine.items():
        path.write_bytes(content)
    cache.execute(favourite := "x = 'used often'", {})
    for i in range(60):
        cache.execute(f"x = {i}" + " " * 5000, {})
        assert favourite.encode() in contents(folder).values()
        assert sum(map(len, contents(folder).values())) <= 100_000
        cache.execute(favourite, {})
    assert cache.clear() > 10 and contents(folder) == mine


def test_processes_share_it_while_another_clears_it(folder):
    def compile_several():
        for scale in (2, 3, 2, 3, 4):
            check(scale=scale)

    def keep_clearing():
        while not done.wait(0.01):
            cache.clear()

    done = multiprocessing.Event()
    (clearing := multiprocessing.get_context("fork").Process(target=keep_clearing)).start()
    try:
        in_children(*[compile_several] * 3)
    finally:
        done.set()
        clearing.join()
    assert clearing.exitcode == 0


def test_a_read_only_folder_is_still_read(builds):
    def child():
        if os.geteuid() == 0:  # root may write anywhere
            for path in (folder, *folder.iterdir()):
                os.chown(path, NOBODY, NOBODY)
            os.setuid(NOBODY)
        with pytest.raises(PermissionError):
            (folder / "probe").touch()
        cache._loaded.clear()
        assert cache.library("kept", None).run_kernel
        assert cache.library("new", lambda: library).run_kernel
        assert cache.execute("x = 5", {})["x"] == 5 and cache.clear() == 0

    check(scale=0.375)
    library = toolchain.Toolchain.build(*builds[0])
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITONGRAD_CACHE_DIR", name)
        cache.library("kept", lambda: library)
        (folder := Path(name)).chmod(0o500)
        in_children(child)


@pytest.mark.parametrize("name", ["cpu", "triton"])
def test_a_full_folder_still_works_and_keeps_no_half_entry(folder, monkeypatch, name):
    @contextlib.contextmanager
    def no_room():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(cache, "_write", no_room()(cache._write))
    check(name, scale=1.875)
    assert contents(folder) == {}


def test_a_folder_that_cannot_be_made(folder):
    folder.touch()
    check(scale=1.75), check("triton", scale=1.75)
    assert cache.clear() == 0
