import pytest

from fastbev.nn import timing

pytest.register_assert_rewrite("bench.support")


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr(timing, "MIN_HOST_SECONDS", 0)
