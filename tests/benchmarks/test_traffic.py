"""The counts of benchmarks/traffic.py, which do not depend on the machine."""

from functools import partial

import pytest
from paths import ROOT


@pytest.fixture
def traffic(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import traffic

    return traffic


def test_a_layer_stays_within_its_launches_and_bytes(traffic):
    ours = traffic.total(traffic.by_name(traffic.tunekit_step))
    assert ours.launches <= 80
    assert ours.bytes <= 2.5e9
    assert 0.145 < ours.seconds <= 0.220  # the large products and attention alone take the first


def test_the_peer_is_counted_by_the_same_rules(traffic):
    wide, narrow = (traffic.total(traffic.by_name(partial(traffic.peft_step, fp32_adapters=x))) for x in (True, False))
    assert wide.bytes > narrow.bytes > 10e9
