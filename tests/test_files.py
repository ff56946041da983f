"""Reading and replacing files. Python and libfastbev replace one in the same way."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from rigs import lopsided_grid, lopsided_rig

from fastbev import Error, Plan, files


@pytest.fixture(params=["rig", "plan"])
def save(request):
    rig = lopsided_rig()
    return (rig if request.param == "rig" else Plan.build(rig, lopsided_grid(), (3, 5))).save


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old").touch()
    return tmp_path / "old"


def test_a_link_is_followed(save, old):
    link = old.with_name("link")
    link.symlink_to(old.name)
    save(link)
    assert link.is_symlink()
    assert old.stat().st_size > 0


def test_permissions_are_kept(save, old):
    old.chmod(0o600)
    save(old)
    assert old.stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anything")
def test_a_read_only_file_is_kept(save, old):
    old.chmod(0o400)
    with pytest.raises(Error, match="cannot write"):
        save(old)
    assert old.stat().st_size == 0


def test_only_a_file_is_replaced(save, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(Error, match="not a file"):
        save(tmp_path / "pipe")
    assert [path.is_fifo() for path in tmp_path.iterdir()] == [True]


def test_a_name_may_be_as_long_as_the_system_allows(save, tmp_path):
    path = tmp_path / f"rig.{'x' * 251}"
    save(path)
    assert path.stat().st_size > 0


def test_reading_reserves_no_more_than_the_file_holds(tmp_path):
    (tmp_path / "small").write_bytes(b"abc")
    assert files.read_bytes(tmp_path / "small", 1 << 60) == files.read_bytes(tmp_path / "small", 3)
    assert b"Pid:" in files.read_bytes("/proc/self/status", 1 << 60)  # which states no size
    for path in (tmp_path / "small", "/dev/zero"):
        with pytest.raises(Error, match="larger than the limit of 2 bytes"):
            files.read_bytes(path, 2)


def test_what_a_killed_process_left_is_removed_and_a_living_one_s_is_not(tmp_path):
    script = """if True:
        import pathlib, sys
        from fastbev import files
        with files.scratch_folder(pathlib.Path()) as scratch, files.replacing("out") as partial:
            (scratch / "a").touch(), partial.write_text("half")
            print(flush=True), sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **pipes) as writer:
        writer.stdout.readline()
        files.write_atomically(tmp_path / "out", b"beside it")
        files.remove_leftovers(tmp_path)
        assert len(os.listdir(tmp_path)) == 3
        writer.kill()
    files.write_atomically(tmp_path / "out", b"after it")
    assert len(os.listdir(tmp_path)) == 2
    with files.scratch_folder(tmp_path):
        pass
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"after it"]


def test_an_input_is_protected_under_every_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("data", "store"):
        os.mkdir(folder)
    for name in ("store/a", "store/b", "other"):
        Path(name).touch()
    os.symlink("../store/a", "data/a")
    os.symlink("../store", "data/images")
    os.link("store/a", "hard")
    for output, source in [
        ("hard", "data/a"),
        ("data/a", "store/a"),
        ("store/a", "data"),
        ("data/images/b", "data"),
        ("store/b", "data/images"),
    ]:
        with pytest.raises(Error, match="one of the inputs"):
            files.protect_inputs(output, [None, "missing", source])
    for output in ("other", "data/new"):
        files.protect_inputs(output, ["data", "store/a"])
