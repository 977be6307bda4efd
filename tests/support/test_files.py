"""Outputs and journals in folders that decline calls, and beside other runs."""

import errno
import os
import stat
import sys

import pytest

import widelimit as wl
from widelimit._distance.sweeps.journal import open_journal
from widelimit._support.files import atomic_output

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX permissions")


@pytest.fixture
def decline(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    previous = os.umask(0o022)
    yield lambda *names: [monkeypatch.setattr(os, name, refuse) for name in names]
    os.umask(previous)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(("old", "new"), [(0o600, 0o600), (0o644, 0o644), (0o640, 0o600)])
def test_an_output_is_never_more_open_than_the_one_it_replaces(tmp_path, decline, old, new):
    (path := tmp_path / "out.csv").touch(old)
    decline("chmod", "chown", "fsync")
    with atomic_output(path) as stream:
        stream.write("secret")
        assert {mode(each) for each in tmp_path.iterdir()} == {old, new}
    assert (path.read_text(), mode(path), len([*tmp_path.iterdir()])) == ("secret", new, 1)


@pytest.mark.parametrize("can_chown", [True, False])
def test_a_groups_rights_do_not_pass_to_another_group(tmp_path, decline, can_chown):
    (path := tmp_path / "out.csv").touch(0o640)
    try:
        os.chown(path, 12345, 12345)
    except OSError:
        pytest.skip("Only root can give a file away.")
    if not can_chown:
        decline("chown")
    with atomic_output(path) as stream:
        stream.write("secret")
    expected = (0o640, 12345, 12345) if can_chown else (0o600, os.getuid(), os.getgid())
    assert (mode(path), path.stat().st_uid, path.stat().st_gid) == expected


def test_a_journal_needs_no_fsync(tmp_path, decline):
    decline("fsync")
    for count in range(2):
        with open_journal(tmp_path / "sweep.jsonl") as journal:
            assert len(journal.records) == count
            journal.start_appending()({"settings": {}})


@pytest.mark.parametrize("is_deleted", [True, False])
@pytest.mark.parametrize("appends", [True, False])
def test_a_sweep_fails_if_its_journal_is_no_longer_its_own(tmp_path, is_deleted, appends):
    path = tmp_path / "sweep.jsonl"
    with pytest.raises(wl.InputError, match="during the run"), open_journal(path) as journal:
        append = journal.start_appending()
        append({"settings": {}})
        if is_deleted:
            path.unlink()
        path.write_text("another's")
        if appends:
            append({"settings": {}})
    assert path.read_text() == "another's"
