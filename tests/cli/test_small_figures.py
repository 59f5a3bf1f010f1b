import numpy as np
import pytest
import tifffile

from sepdask.cli import main
from sepdask.cli.results import throughput


def test_a_slow_job_does_not_round_to_nothing():
    assert throughput(31_250.2) == "31,250 voxels a second"
    assert throughput(31_250_200) == "31.3 million voxels a second"


@pytest.mark.parametrize(("compression", "chunks"), [(None, "none"), ("zlib", "1×8×9")])
def test_info_gives_the_chunks_of_slices_that_have_any(tmp_path, capsys, compression, chunks):
    for z in range(2):
        tifffile.imwrite(tmp_path / f"{z}.tif", np.ones((8, 9), np.uint8), compression=compression)
    with pytest.raises(SystemExit, match="0"):
        main(["info", str(tmp_path)])
    assert ["Chunks:", chunks] in map(str.split, capsys.readouterr().out.splitlines())
