import numpy as np
import pytest

import sepdask as sd
from sepdask.io.labels.swc import read_swc


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff# a\r\n\r\n1\t2\t5.5\t20\t6\t1.5\t-1\r\n 2 2 54 20 6 1.5 1 # b\r\n",
        "# OFFSET 5.5 20 6\n# COLOR 0.5,0.1,1\n1 2 0 0 0 1.5 -1\n2 2 48.5 0 0 1.5 1",
        "#OFFSET 5,5 20,0 6,0\n1 2 0 0 0 1,5 -1\n2 2 48,5 0,0 0,0 1,5 1",
        "1,2,5.5,20,6,1.5,-1\n2, 2, 54, 20, 6, 1.5, 1",
        "id;type;x;y;z;r;parent\n1;2;5,5;20;6;1,5;-1\n2;2;54;20;6;1,5;1\n;;;;;;\n",
        "n , z , y , x , r , pid , type\n1,6,20,5.5,1.5,−1,2\n2,6,20,54,1.5,1,2",
        "0 NA 5.5 20 6 1.5 -1 9 9\n1.0 2 5.4e1 20 6 1.5 0 9 9",
    ],
)
def test_dialects(tmp_path, text):
    (tmp_path / "a.swc").write_text(text, encoding="utf-8")
    points, radii, parents = read_swc(str(tmp_path / "a.swc"))
    assert points.tolist() == [[6, 20, 5.5], [6, 20, 54]]
    assert (radii.tolist(), parents.tolist()) == ([1.5, 1.5], [0, 0])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 2 1 1 1 1", "6 columns"),
        ("2 2 NA 1 1 1 1", "x is 'NA'"),
        ("1 2 1 1 1 1 -1", "id 1 is repeated from line 2"),
        ("2 2 1 1 1 1 7", "no node 7"),
        ("# OFFSET 1 2", "OFFSET must be"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "a.swc").write_text(f"# a\n1 2 0 0 0 NA -1\n{line}\n")
    with pytest.raises(sd.InputError, match=f"line 3: .*{message}"):
        read_swc(str(tmp_path / "a.swc"))


def test_real_files(data):
    paths = list((data / "formats_field/swc").iterdir())
    assert len(paths) >= 5
    for path in paths:
        points, radii, _ = read_swc(str(path))
        np.testing.assert_array_equal(
            np.column_stack([points[:, ::-1], radii]), np.loadtxt(path)[:, 2:6]
        )
