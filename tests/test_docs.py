"""The manual is true: its code runs, its references match the package, and its links resolve."""

import ast
import inspect
import re
import runpy
import shlex
import shutil
import struct
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import tifffile
import typer.main
import zarr
from scipy import ndimage

import sepdask as sd
from benchmarks.viewer import tutorial
from sepdask.cli import app, main
from sepdask.io.readers import signatures
from sepdask.jobs.declaration.base import declared_jobs
from sepdask.jobs.declaration.parameters import parameters_of
from sepdask.jobs.demo.phantom import vessel_phantom
from sepdask.learn.network.design import Preset
from sepdask.models import loading
from sepdask.viewer.project import Project
from sepdask.viewer.reader import layer_data
from sepdask.viewer.session import Session
from sepdask.viewer.strokes import swept

ROOT = Path(__file__).resolve().parents[1]
PAGES = [
    *(ROOT / name for name in ("README.md", "CHANGELOG.md")),
    *ROOT.glob("docs/**/*.md"),
    *ROOT.glob("deploy/**/*.md"),
]
FENCED = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.M | re.S)


def read(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page):
    return FENCED.findall(read(page))


def sections(page):
    """The prose under each heading, by the anchor that GitHub gives it."""
    _, *parts = re.split(r"^#+ (.+)$", FENCED.sub("", read(page)), flags=re.M)
    found = {}
    for title, text in zip(parts[::2], parts[1::2], strict=True):
        found.setdefault(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"), text)
    return found


def links(page):
    """Each relative link's file and anchor."""
    for target in re.findall(r"\]\(([^)\s]+)\)", FENCED.sub("", read(page))):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def run(kind, code, session):
    if kind == "python":
        return exec(code, session)
    assert kind == "sh"
    for line in code.replace("\\\n", " ").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "sepdask"
        with pytest.raises(SystemExit) as stopped:
            main(arguments)
        assert not stopped.value.code, line


def test_tutorial(tmp_path, monkeypatch):
    """With the strokes of its pictures, but with no window."""

    def view(image, *results):
        assert len(layer_data([image, *results], {})) == 1 + len(results)
        if not results:
            with closing(Session(Project("vessels.project", image, {}))) as session:
                for value, strokes in tutorial.FIRST + tutorial.CORRECTIONS:
                    for ends in (ends for line in strokes for ends in pairwise(line)):
                        ends = np.insert(ends, 0, tutorial.SLICE, axis=1)
                        session.strokes.paint(swept(*ends, (0, 1.5, 1.5)), value)
                session.strokes.commit()
                session.learn()
                session.wait()
                session.model.save("vessels.sepdask")

    monkeypatch.chdir(tmp_path)
    truth = tutorial.follow(view)["vessels"]
    assert sd.evaluate("result.ome.zarr", truth.astype("u1")).f1 > 0.75
    assert 'alt="overlay"' in Path("result.html").read_text("utf-8")
    classes = sd.open_image("result.ome.zarr/labels/segmentation").to_numpy()
    np.testing.assert_array_equal(tifffile.imread("crop.ome.tif"), classes[:, :96, :96])


def test_readme_python(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # A smaller volume than the demo's is quicker.
    volumes = vessel_phantom((48, 64, 64), seed=1)
    for name, volume in zip(("vessels", "truth"), volumes, strict=True):
        zarr.create_array(f"sepdask-demo/synthetic-{name}.zarr", data=volume, dimension_names="zyx")
    monkeypatch.setattr(Preset, "steps", lambda *_: 80)  # the default takes a quarter of a minute
    (code,) = (code for kind, code in blocks("README.md") if kind == "python")
    run("python", code, {})
    assert float(capsys.readouterr().out) > 0.65


def test_readme_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    truth = (ndimage.gaussian_filter(rng.normal(size=(2, 128, 128)), (0, 9, 9)) > 0).astype("u1")
    images = rng.poisson(np.linspace(10, 60, 128) + 150 * truth).astype(np.uint16)
    tifffile.imwrite("stack.tif", images[0, ::2, ::2])
    tifffile.imwrite("stack_labels.tif", truth[0, ::2, ::2])
    sd.convert(images[1], "brain.ome.zarr")
    zarr.create_array("truth.zarr", data=truth[1])
    # The block that installs and tests is what CI itself runs.
    (code,) = (c for kind, c in blocks("README.md") if kind == "sh" and "make test" not in c)
    run("sh", code, {})
    assert sd.evaluate("axons.ome.zarr", "truth.zarr").f1 > 0.9


def test_links_resolve():
    broken = [
        f"{page.relative_to(ROOT)} -> {target}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in sections(target))
    ]
    assert not broken


def test_every_page_is_in_an_index():
    indexes = [page for page in PAGES if page.name == "README.md"]
    listed = {target for index in indexes for target, _ in links(index)}
    assert set(PAGES) - listed <= {ROOT / "README.md"}


def is_defined(name, file):
    return re.search(rf"(def |class |^){name}\b", read(file), re.M)


def test_source_files_and_benchmarks_that_are_named_exist():
    missing = []
    for page in PAGES:
        named = re.findall(r"`(\w+/[\w/]+\.py)(?:::(\w+))?`", read(page))
        named += [
            (
                module.replace(".", "/")
                + ("" if (ROOT / module.replace(".", "/")).is_dir() else ".py"),
                "",
            )
            for module in re.findall(r"-m (benchmarks(?:\.[a-z_]+)+)", read(page))
        ]
        named += [
            (f"benchmarks/{folder}/{module}.py", "")
            for folder, module in re.findall(r"`(accuracy|papers|scale|speed)\.(\w+)", read(page))
        ]
        for path, name in named:
            files = [base / path for base in (ROOT, ROOT / "sepdask") if (base / path).exists()]
            if not files or (name and not is_defined(name, files[0])):
                missing.append(f"{page.name}: {path} {name}")
    assert not missing


def examples(language):
    return [code for page in PAGES for kind, code in blocks(page) if kind.split()[:1] == [language]]


def test_every_command_in_an_example_parses():
    commands = typer.main.get_command(app).commands
    lines = "".join(examples("sh")).replace("\\\n", " ").splitlines()
    calls = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("sepdask ")]
    assert len(calls) > 30
    for name, *arguments in calls:
        commands[name].make_context(name, arguments)


def test_every_call_in_an_example_fits_its_function():
    nodes = [node for code in examples("python") for node in ast.walk(ast.parse(code))]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    ours = [call for call in calls if re.fullmatch(r"sd\.\w+", ast.unparse(call.func))]
    assert len(ours) > 30
    for call in ours:
        keywords = dict.fromkeys(keyword.arg for keyword in call.keywords)
        inspect.signature(getattr(sd, call.func.attr)).bind(*call.args, **keywords)


def test_every_flag_and_name_in_the_prose_exists():
    commands = typer.main.get_command(app).commands.values()
    flags = {flag for c in commands for p in c.params for flag in (*p.opts, *p.secondary_opts)}
    of_other_programs = {"--help", "--protocol"}
    unknown = []
    for page in (page for page in PAGES if page.parent.name not in ("deploy", "results")):
        spans = re.findall(r"`([^`]+)`", FENCED.sub("", read(page)))
        ours = " ".join(span for span in spans if span.startswith(("--", "sepdask ", "sd.")))
        found = set(re.findall(r"--[a-z][\w-]*", ours)) - flags - of_other_programs
        found |= set(re.findall(r"\bsd\.(\w+)", ours)) - set(sd.__all__)
        unknown += [f"{page.name}: {name}" for name in found]
    assert not unknown


def test_the_reference_is_what_make_reference_writes():
    pages = runpy.run_path(str(ROOT / "docs/generate_reference.py"))["pages"]()
    assert {path: path.read_text("utf-8") for path in pages} == pages


def test_every_option_is_documented():
    missing = [
        (spec.__name__, each.name)
        for spec in declared_jobs()
        for each in parameters_of(spec)
        if not each.doc
    ]
    assert not missing


NEW_JOB = """
import runpy, numpy as np, sepdask as sd
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from benchmarks.viewer import tutorial
from sepdask.viewer.project import Project
from sepdask.viewer.reader import layer_data
from sepdask.viewer.session import Session
from sepdask.viewer.strokes import swept
from sepdask.cli import app
np.save("a.npy", image := np.arange(12, dtype="u1").reshape(3, 4))
sd.invert(image, "python.zarr", top=20, region="1:3,:")
app("invert a.npy --top 20 --region 1:3,: --out command.zarr".split(), standalone_mode=False)
step = 'run = "invert"\\ntop = 20\\nregion = "1:3,:"\\nout = "step.zarr"'
Path("job.toml").write_text(f'version = 1\\ninputs = "a.npy"\\nmin_age = "0s"\\n[[steps]]\\n{step}')
app(["run", "job.toml"], standalone_mode=False)
for name in ("python", "command", "step"):
    assert np.array_equal(sd.open_image(f"{name}.zarr"), [20 - image[1:]])
assert "The value that 0 becomes." in "".join(runpy.run_path(GENERATOR)["pages"]().values())
"""


def test_the_example_of_a_new_job_appears_everywhere(tmp_path):
    (code,) = (code for kind, code in blocks("docs/architecture.md") if "declare(" in code)
    assert len(code.splitlines()) <= 60
    package = shutil.copytree(Path(sd.__file__).parent, tmp_path / "sepdask")
    (package / "jobs/invert").mkdir()
    (package / "jobs/invert/spec.py").write_text(code)
    with (package / "__init__.pyi").open("a") as exports:
        exports.write("from .jobs.invert.spec import invert as invert\n")
    script = f"GENERATOR = {str(ROOT / 'docs/generate_reference.py')!r}\n{NEW_JOB}"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def example_of(name):
    """Run the block of docs/architecture.md that defines ``name``, and return that."""
    (code,) = (code for _, code in blocks("docs/architecture.md") if f" {name}" in code)
    exec(code, session := {"__name__": __name__})
    return session[name]


def test_the_example_of_a_new_reader(tmp_path, monkeypatch):
    reader = signatures._one_image(example_of("read_toy"))
    monkeypatch.setitem(signatures._BY_CONTENT, rb"TOY1", reader)
    voxels = np.arange(2 * 5 * 6, dtype="<u2").reshape(2, 5, 6)
    (tmp_path / "a.toy").write_bytes(struct.pack("<4s3if", b"TOY1", 2, 5, 6, 0.5) + voxels.data)
    image = sd.open_image(sd.convert(tmp_path / "a.toy", tmp_path / "a.zarr").output)
    np.testing.assert_array_equal(image, voxels)
    assert image.z.values.tolist() == [0, 0.5]


def test_the_example_of_a_new_model(tmp_path, monkeypatch, make_model):
    strongest = example_of("Strongest")
    monkeypatch.setitem(loading._CLASSIFIERS, "strongest", strongest.from_archive)
    model = make_model()
    replace(model, classifier=strongest(len(model.features))).save(path := tmp_path / "a.model")
    image = np.random.default_rng(0).normal(size=(20, 24, 28)[-len(model.axes) :])
    responses = sd.open_image(sd.write_features(image, model, tmp_path / "responses.zarr").output)
    result = sd.segment(image, path, tmp_path / "a.zarr", probabilities="float32")
    expected = responses.values.max(axis=0).clip(0, 1)
    assert 0 < expected.mean() < 1
    np.testing.assert_allclose(sd.open_image(result.output)[0], expected, atol=1e-6)
