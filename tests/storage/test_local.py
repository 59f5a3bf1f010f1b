import pytest

from sepdask.storage.local import atomic_write


def test_a_draft_replaces_the_file_only_if_it_is_finished(tmp_path):
    (path := tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")
    with atomic_write(path) as draft:
        draft.write_text("new")
        assert path.read_text() == "old"
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "new")
