import json
import shutil
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_verify_passes_only_what_is_finished_and_whole(run, tmp_path):
    out = shutil.copytree(FIXTURES / "output_v1_done.zarr", tmp_path / "out.zarr")
    assert run("verify", out)[0] == 0
    (out / "0/c/0/1/0").unlink()
    assert "finished" in run("info", out)[1]
    status, text, _ = run("verify", out)
    assert status == 1
    assert "  0/c/0/1/0: missing\n" in text
    status, text, _ = run("verify", out, "--repair", "--json")
    assert (status, json.loads(text)["ok"], json.loads(text)["shards_dropped"]) == (1, False, 1)
    status, text, _ = run("verify", out)
    assert status == 1
    assert "NOT FINISHED: 1 of 2 shards" in text
    assert run("verify", tmp_path)[0] == 2
