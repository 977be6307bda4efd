import errno
import os
import subprocess
import sys

import filelock
import pytest

from widelimit._support.locks import locked


def is_free(path):
    with path.open("ab", buffering=0) as file, locked(file) as free:
        return free


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_kill_frees_the_file_although_a_forked_worker_lives_on(tmp_path):
    script = """
import os, sys
from widelimit._support.locks import locked

with open(sys.argv[1], "ab", buffering=0) as file, locked(file):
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
