import errno
import os
import subprocess
import sys

import filelock
import pytest

import widelimit as wl
from widelimit._support.files import LockedFile


def is_free(path):
    try:
        with LockedFile(path, "a", path):
            return True
    except wl.InputError:
        return False


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_kill_frees_the_file_although_a_forked_worker_lives_on(tmp_path):
    script = """
import os, pathlib, sys
from widelimit._support.files import LockedFile

path = pathlib.Path(sys.argv[1])
with LockedFile(path, "a", path):
    if not os.fork():
        print(flush=True)
    sys.stdin.read()
    os._exit(0)
"""
    path = tmp_path / "runs.jsonl"
    command = [sys.executable, "-c", script, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert not is_free(path)
        process.kill()
        process.wait()
        assert is_free(path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_system_without_locks_stays_usable(tmp_path, monkeypatch):
    def unsupported(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock, "lock_descriptor", unsupported)
    assert is_free(tmp_path / "runs.jsonl")
