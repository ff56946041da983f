import pytest

from fastbev.bench import timing

pytest.register_assert_rewrite("bench.support")


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr(timing, "MIN_HOST_SECONDS", 0)
