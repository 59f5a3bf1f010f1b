import json
import warnings

import numpy as np
import pytest
import tifffile

from sepdask.cli import main


class JobFolder:
    """A folder with a 2D model, in which to write and run job files."""

    SEGMENT = '[[steps]]\nrun = "segment"\nmodel = "axons.sepdask"\n'

    def __init__(self, path, model, capsys):
        self.path, self.file, self.model, self._capsys = path, path / "job.toml", model, capsys
        path.mkdir()
        model.save(path / "axons.sepdask")

    def add(self, name, seed=0):
        image = np.random.default_rng(seed).integers(0, 100, (32, 48), dtype=np.uint8)
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(self.path / name, image)
        return image

    def write(self, inputs="raw/*.tif", out="out/{name}.ome.zarr", top="", more=""):
        """A job of one step. ``top`` goes before that, and ``more`` after."""
        head = f"version = 1\ninputs = {json.dumps(inputs)}\n{top}\n"
        self.file.write_text(f'{head}{self.SEGMENT}out = "{out}"\n{more}', encoding="utf-8")

    def run(self, *flags):
        with pytest.raises(SystemExit) as stopped, warnings.catch_warnings():
            warnings.filterwarnings("default", module="sepdask")
            main(["run", str(self.file), *flags])
        self.out, self.err = self._capsys.readouterr()
        return stopped.value.code

    def states(self, *flags):
        """Run, and give each input's state by its path from here."""
        status = self.run("--json", *flags)
        assert self.out, self.err
        self.result = json.loads(self.out)
        inputs = {i["input"].removeprefix(f"{self.path}/"): i for i in self.result["inputs"]}
        self.errors = {name: each["error"] for name, each in inputs.items() if each["error"]}
        assert (status, self.result["ok"]) == ((1, False) if self.errors else (0, True))
        return {name: each["state"] for name, each in inputs.items()}


@pytest.fixture
def job(tmp_path, make_model, capsys):
    # No character of the job's own folder may be taken for a pattern or a placeholder.
    return JobFolder(tmp_path.resolve() / "étude [1] {name}*", make_model("yx"), capsys)
