import sys

import psutil
import pytest

import widelimit as wl
from widelimit._support import memory

MB = 10**6


def v1(cap, usage, cache):
    return {
        "memory.limit_in_bytes": cap * MB,
        "memory.usage_in_bytes": usage * MB,
        "memory.stat": f"total_rss 5\ntotal_inactive_file {cache * MB}\ntotal_active_file 0",
    }


def v2(cap, usage, cache):
    return {
        "memory.max": cap * MB if cap else "max",
        "memory.current": usage * MB,
        "memory.stat": f"anon 5\ninactive_file 0\nactive_file {cache * MB}",
    }


@pytest.mark.parametrize(
    ("membership", "groups", "free"),
    [
        ("0::/", {"": v2(200, 150, 30)}, 80),
        ("0::/job/step", {"job": v2(200, 150, 0), "job/step": v2(None, 10, 0)}, 50),
        ("0::/job/step", {"job": v2(200, 20, 0), "job/step": v2(100, 10, 0)}, 90),
        ("0::/", {"": v2(200, 201, 0)}, 0),
        ("4:memory:/docker/hidden\n1:cpu:/\n0::/", {"memory": v1(200, 190, 60)}, 70),
        ("4:memory:/job", {"memory": v1(10**12, 0, 0), "memory/job": v1(90, 10, 0)}, 80),
    ],
)
def test_a_containers_cap_is_seen(tmp_path, monkeypatch, membership, groups, free):
    (tmp_path / "cgroup").write_text(membership + "\n")
    for folder, files in groups.items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, contents in files.items():
            (tmp_path / folder / name).write_text(f"{contents}\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.available_memory() == free * MB
    with pytest.raises(wl.ResourceError, match=r"would need 100\.0 MB"):
        memory.require_memory(100 * MB, "It", "Do less.")


def test_a_system_without_control_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "absent")
    assert 0 < memory.available_memory() <= psutil.virtual_memory().total


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux's limits are read")
@pytest.mark.parametrize(("name", "used"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_ulimit_is_seen(name, used):
    process, kind = psutil.Process(), getattr(psutil, name)
    before = process.rlimit(kind)
    process.rlimit(kind, (getattr(process.memory_info(), used) + 200 * MB, before[1]))
    try:
        free = memory.available_memory()
    finally:
        process.rlimit(kind, before)
    assert free == pytest.approx(200 * MB, rel=0.1)
