from sepdask.errors import counted


def test_only_one_is_singular():
    assert [counted(n, "core") for n in range(3)] == ["0 cores", "1 core", "2 cores"]
