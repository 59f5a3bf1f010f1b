import warnings

from sepdask.errors import SepdaskWarning, collect_doubts, counted, current_doubts


def test_only_one_is_singular():
    assert [counted(n, "core") for n in range(3)] == ["0 cores", "1 core", "2 cores"]


def test_doubts_are_collected_once_each_even_if_hidden():
    with warnings.catch_warnings(action="ignore"), collect_doubts() as outer:
        warnings.warn("first", SepdaskWarning, stacklevel=1)
        with collect_doubts() as inner:
            for _ in range(2):
                warnings.warn("see s3://user:secret@bucket/a", SepdaskWarning, stacklevel=1)
            warnings.warn("not ours", stacklevel=1)
            assert current_doubts() == inner == ["see s3://bucket/a"]
    assert outer == ["first", *inner]
    assert current_doubts() == []
