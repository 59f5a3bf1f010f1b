import errno
import os
import zipfile
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

import sepdask as sd
from sepdask.storage.local import atomic_write, expand_path, with_slashes
from sepdask.storage.retries import is_transient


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


def test_a_full_disk_names_the_file(tmp_path):
    with pytest.raises(OSError, match=r"No space.*new/a'"), atomic_write(tmp_path / "new/a"):
        raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("loop/a", "loop"),
        ("~no-such-user/a", "no such user"),
        ("a\0", "character"),
        ("a" * 999, "long"),
    ],
)
def test_paths_that_can_name_no_file_are_refused(tmp_path, monkeypatch, make_model, path, reason):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    model = make_model()
    for use in (sd.open_image, sd.load, sd.verify, model.save, partial(sd.write_report, model)):
        with pytest.raises(sd.InputError, match=reason):
            use(f"{path}.html")


def test_a_name_may_begin_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~old").mkdir()
    assert [expand_path(p).as_posix() for p in ("~scan.tif", "~old/a")] == ["~scan.tif", "~old/a"]


def test_a_model_gets_its_folder_and_keeps_its_doubts(tmp_path, make_model):
    model = replace(make_model(), doubts=("Few <labels>.",))
    model.save(path := tmp_path / "new/model.sepdask")
    assert sd.load(path).doubts == model.doubts
    assert model.fingerprint() == make_model().fingerprint()
    assert "Few &lt;labels&gt;." in sd.write_report(path, tmp_path / "more/a.html").read_text()


def test_a_model_is_not_named_like_another_format_and_spares_a_foreign_zip(tmp_path, make_model):
    with pytest.raises(sd.InputError, match=r"like a \.onnx file"):
        make_model().save(tmp_path / "model.ONNX")
    with zipfile.ZipFile(tmp_path / "theirs.zip", "w") as file:
        file.writestr("meta.json", "{}")
    with pytest.raises(sd.InputError, match="never replaced"):
        make_model().save(tmp_path / "theirs.zip")


def test_what_differs_on_windows(monkeypatch):
    in_use = PermissionError(errno.EACCES, "The file is being used by another process")
    assert not is_transient(in_use) and with_slashes(r"a\b.tif") == r"a\b.tif".replace(os.sep, "/")
    in_use.winerror = 32
    assert is_transient(in_use)
    monkeypatch.setattr("sepdask.storage.local.os", SimpleNamespace(sep="\\"))
    assert with_slashes(r"C:\scans\a.nd2\2") == "C:/scans/a.nd2/2"
