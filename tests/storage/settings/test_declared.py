"""Memory caps and declared profiles in a site file."""

import pytest

from halograph.flows.config.job_file import load_site
from halograph.storage.errors import InputError


def site_of(tmp_path, text):
    (tmp_path / "site.yaml").write_text(text)
    return load_site(tmp_path / "site.yaml")


def test_a_declared_profile_gives_workers_links_and_uplinks(tmp_path):
    text = """
profile:
  workers:
    gpu: {dense: 9000, memory: 24GB, site: cloud}
    cpu: {count: 2, site: office}
  links:
    office: {rate: 1Gbit}
    office/cloud: {rate: 100 Mbit/s, latency: 20ms}
"""
    cluster = site_of(tmp_path, text).profile.cluster()
    assert cluster.names == ["gpu", "cpu0", "cpu1"]
    assert (cluster.workers[0].dense_speed, cluster.workers[0].memory_bytes) == (9e12, 24e9)
    assert [(x.latency_seconds, x.bytes_per_second) for x in cluster.links] == [(0.02, 12.5e6)] * 2 + [(1e-4, 125e6)]
    assert vars(cluster.shared[0]) == {"first": (0,), "second": (1, 2), "bytes_per_second": 12.5e6}


def test_caps_are_for_all_workers_or_by_name(tmp_path):
    assert site_of(tmp_path, "memory: 2GB").memory_caps(["a", "b"]) == {"a": 2e9, "b": 2e9}
    assert site_of(tmp_path, "memory: {b: 1MiB, gone: 1GB}").memory_caps(["a", "b"]) == {"b": 1 << 20}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("memory: lots", "memory is 'lots', but must be a size such as 2GB"),
        ("memory: {w0: 0GB}", "memory.w0 is '0GB'"),
        ("profile_days: -1", "profile_days is -1"),
        ("profile: {workers: {}}", "profile.workers is 0, but must be 1 to 1024 workers"),
        ("profile: {workers: {a: {speed: 3}}}", "Unknown key profile.workers.a.speed. The keys are: count"),
        ("profile: {workers: {a: {dense: 0}}}", "profile.workers.a.dense is 0"),
        ("profile: {workers: {a: {count: 1.5}}}", "profile.workers.a.count is 1.5"),
        ("profile: {workers: {a: {count: 2}, a1: {}}}", "two workers called a1"),
        ("profile: {workers: {a: {site: x}}, links: {x/y: {}}}", "profile.links.x/y must be .* The sites: x"),
        ("profile: {workers: {a: {}}, links: {default: {rate: 100}}}", "rate is 100, but must be a rate such as"),
        ("profile: {workers: {a: {}}, links: {default: {latency: soon}}}", "latency is 'soon'"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        site_of(tmp_path, text)
