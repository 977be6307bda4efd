import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_no_call_assumes_the_cpu():
    """In a process of its own, since a simulated device cannot be taken away again."""
    pytest.importorskip("torch", minversion="2.10")
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("on_device.py")]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout
