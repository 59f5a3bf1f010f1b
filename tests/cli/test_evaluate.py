import json
import re
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from sepdask.cli import main


@pytest.fixture
def evaluate(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    truth = rng.random((40, 50)) < 0.3
    Image.fromarray(truth).save("truth.png")
    tifffile.imwrite("p.tif", (0.7 * rng.random(truth.shape) + 0.3 * truth).astype(np.float32))

    def evaluate(flags):
        with pytest.raises(SystemExit) as stopped:
            main(f"evaluate p.tif --truth truth.png --workers 1 {flags}".split())
        return stopped.value.code, *capsys.readouterr()

    return evaluate


def test_the_printed_threshold_gives_the_best_f1(evaluate):
    status, out, _ = evaluate("--cl-dice --curves curves.png")
    assert status == 0
    assert all(name in out for name in ("PR-AUC", "clDice", "bits", "Rand index"))
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    threshold = re.search(r"at threshold (\S+)", out)[1]
    scores = json.loads(evaluate(f"--threshold {threshold} --json")[1])
    assert scores["f1"] == scores["best_f1"]


@pytest.mark.parametrize(
    ("name", "cause"), [("truth.png", "exists"), ("c.txt", ".png"), ("truth.png/c.png", "folder")]
)
def test_a_bad_name_for_the_curves_is_refused_before_scoring(evaluate, name, cause):
    status, out, err = evaluate(f"--curves {name}")
    assert (status, out) == (2, "")
    assert cause in err
