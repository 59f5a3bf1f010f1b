import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr

import sepdask as sd
from sepdask.cli import main

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("within", ["", "labels/segmentation", "labels/segmentation/0"])
def test_info_says_that_an_output_is_unfinished(run, within):
    place = FIXTURES / "output_v1_unfinished.zarr" / within
    status, text, _ = run("info", place)
    assert status == 0
    assert "NOT FINISHED" in text
    assert "segment 1 of 2" in text
    fields = json.loads(run("info", place, "--json")[1])
    assert (fields["finished"], fields["classes"], fields["shape"][-2:]) == (False, [0, 1], [4, 6])


def test_info_on_an_image_and_its_output(run, tmp_path, make_model):
    sizes = {"axes": "YX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    tifffile.imwrite(tmp_path / "a.ome.tif", np.ones((8, 600), np.uint16), metadata=sizes)
    image = json.loads(run("info", tmp_path / "a.ome.tif", "--json")[1])
    assert (image["axes"], image["shape"], image["dtype"]) == ("yx", [8, 600], "uint16")
    assert (image["voxel_size"], image["units"]["x"]) == ({"y": 0.5, "x": 0.5}, "micrometer")
    sd.segment(tmp_path / "a.ome.tif", make_model("yx"), tmp_path / "out.zarr")
    output = json.loads(run("info", tmp_path / "out.zarr", "--json")[1])
    assert (output["finished"], output["levels"]) == (True, [[1, 8, 600], [1, 4, 300]])
    assert list(output["stages"]) == ["segment", "level1"]
    (tmp_path / "out.zarr/sepdask/level1/c.0.0.0").unlink()
    assert "DAMAGED" in run("info", tmp_path / "out.zarr")[1]


def test_info_describes_an_array_whose_axes_are_not_known(run, tmp_path):
    zarr.create_array(tmp_path / "a.zarr", shape=(5, 6, 7, 8), chunks=(1, 2, 3, 4), dtype="u1")
    status, text, _ = run("info", tmp_path / "a.zarr")
    assert status == 0
    assert all(part in text for part in ("not known", "5×6×7×8", "1×2×3×4"))
    assert "tzyx" in run("info", tmp_path / "a.zarr", "--axes", "tzyx")[1]


@pytest.mark.parametrize("name", ["mlp.model", "full.bank", "separable.bank", "rank1.dictionary"])
def test_info_on_saved_values(run, name):
    path = FIXTURES / "files_v1" / name
    assert json.loads(run("info", path, "--json")[1])["kind"] == path.suffix[1:]
    assert type(sd.load(path)).__name__ in run("info", path)[1]


def test_text_from_files_stays_text(run, tmp_path):
    out = shutil.copytree(FIXTURES / "output_v1_done.zarr", tmp_path / "out.zarr")
    root = json.loads((out / "zarr.json").read_text())
    root["attributes"]["sepdask"]["job"]["kind"] = "\x1b[2J\n\x9b"
    (out / "zarr.json").write_text(json.dumps(root))
    assert r"\x1b[2J\n\x9b" in run("info", out)[1]
    zarr.create_group(tmp_path / "group.zarr").create_group("\x1b[2J")
    status, _, error = run("info", tmp_path / "group.zarr")
    assert (status, "\x1b" in error, r"\x1b[2J" in error) == (2, False, True)


@pytest.mark.parametrize(("compression", "chunks"), [(None, "none"), ("zlib", "1×8×9")])
def test_info_gives_the_chunks_of_slices_that_have_any(tmp_path, capsys, compression, chunks):
    for z in range(2):
        tifffile.imwrite(tmp_path / f"{z}.tif", np.ones((8, 9), np.uint8), compression=compression)
    with pytest.raises(SystemExit, match="0"):
        main(["info", str(tmp_path)])
    assert ["Chunks:", chunks] in map(str.split, capsys.readouterr().out.splitlines())
