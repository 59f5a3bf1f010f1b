import pytest

from sepdask.cluster.progress import progress


@pytest.fixture
def clock(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    now = [0.0]
    monkeypatch.setattr("sepdask.cluster.progress.monotonic", lambda: now[0])
    return now


def test_a_log_gets_few_plain_lines_with_rate_and_time_left(clock, capsys):
    with progress("segment", 7200, show=True, unit="shards") as advance:
        for _ in range(7200):
            clock[0] += 0.5
            advance(1)
    out, err = capsys.readouterr()
    lines = err.splitlines()
    assert lines[0] == "segment: 0% (10 of 7,200 shards), 2 shards/s, 0:59:55 left"
    assert lines[-1] == "segment: 100% (7,200 of 7,200 shards), 2 shards/s, took 1:00:00"
    assert 60 < len(lines) < 100
    assert out == ""


def test_there_is_a_last_line_after_a_failure_and_with_nothing_to_do(clock, capsys):
    with pytest.raises(KeyError), progress("a", 4, show=True) as advance:
        clock[0] += 2
        advance(1)
        raise KeyError
    with progress("b", 0, show=True), progress("c", 1, show=False):
        pass
    expected = "a: 25% (1 of 4), 0.5/s, took 0:00:02\nb: 100% (0 of 0), 0/s, took 0:00:00\n"
    assert capsys.readouterr().err == expected
