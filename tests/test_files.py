"""Python and libfastbev replace a file in the same way."""

import os

import pytest
from rigs import lopsided_grid, lopsided_rig

from fastbev import Error, Plan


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
