import base64
import io
import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from sklearn.metrics import f1_score

import sepdask as sd
from sepdask.cli import main
from sepdask.learn import held_out
from sepdask.learn.sampling.labels import LabelBlock
from sepdask.report import sample

HOSTILE = '<img src=x onerror="alert(1)">&{{7*7}}'


class Page(HTMLParser):
    """Reading a report also checks that it runs nothing and fetches nothing."""

    def __init__(self, html):
        super().__init__()
        self.words, self.pictures = [], {}
        self.feed(html.read_text("utf-8") if isinstance(html, Path) else html)
        self.text = " ".join(" ".join(self.words).split())
        assert "url(" not in self.text and "@import" not in self.text

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        assert tag not in ("script", "link", "iframe", "object", "a")
        assert not any(name.startswith("on") for name in attributes)
        if tag == "img":
            data = base64.b64decode(attributes["src"].removeprefix("data:image/png;base64,"))
            self.pictures.setdefault(attributes["alt"], np.array(Image.open(io.BytesIO(data))))

    def handle_data(self, data):
        self.words.append(data)

    def before(self, words):
        return float(re.search(rf"([\d.]+)%? {words}", self.text)[1])


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 100, shape, dtype=np.uint8)


def command(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main(list(map(str, arguments)))
    return stopped.value.code


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_names_are_text_everywhere(make_model):
    model = replace(make_model("yx"), class_names={1: HOSTILE})
    image, file = noise(40, 50), f"{HOSTILE}.sepdask"
    model.save(file)
    done = sd.segment(image, model, f"{HOSTILE}.zarr")
    pages = [
        sd.write_report(file, "a.html", images=image, labels=image > 50, held_out=True),
        sd.write_report(done, "b.html"),
        model._repr_html_(),
        done._repr_html_(),
    ]
    assert all(HOSTILE in Page(page).text for page in pages)


def test_notebook_displays_of_banks_and_plans(make_model):
    taps = np.zeros((1, 3, 3))
    taps[0, 0, 2], taps[0, 2, 0] = 1, -1
    picture = Page(sd.FilterBank(taps)._repr_html_()).pictures["filters"][1:-1, 1:-1].astype(int)
    np.testing.assert_array_equal(np.sign(picture[..., 0] - picture[..., 2]), taps[0])
    for ndim in (1, 3, 4):
        page = Page(sd.SeparableBank([np.ones((200, 3))] * ndim)._repr_html_())
        assert "200 filters" in page.text and bool(page.pictures) == (ndim < 4)
    plan = sd.segment(noise(40, 50), make_model("yx"), "out.zarr", dry_run=True)
    assert all(
        " ".join(line.split()) in Page(plan._repr_html_()).text for line in str(plan).split("\n")
    )


@pytest.mark.parametrize("shape", [(60, 70), (5, 30, 40)])
def test_held_out_scores_are_scikit_learns(make_model, shape):
    model, image = make_model("yx", classes=(1, 2, 5)), noise(*shape)
    labels = np.array([0, 1, 2, 5], np.uint8)[noise(*shape, seed=1) % 4]
    sd.segment(image, model, "out.zarr", probabilities="none")
    found = sd.open_image("out.zarr").to_numpy()
    expected = f1_score(labels[labels > 0], found[labels > 0], labels=[2, 5], average="micro")
    page = Page(sd.write_report(model, "a.html", images=image, labels=labels, held_out=True))
    assert page.before("F1 on held-out") == pytest.approx(expected, abs=5e-4)


def test_no_scored_voxel_is_near_a_fitted_one_and_each_is_scored_once(make_model, monkeypatch):
    fitted, scored = [], []

    def spying(function, seen):
        def spy(client, labelling, *more, **options):
            seen.append(labelling.read(LabelBlock(0, 0, 0))[1])
            return function(client, labelling, *more, **options)

        return spy

    monkeypatch.setattr(held_out, "Sampler", spying(held_out.Sampler, fitted))
    monkeypatch.setattr(held_out, "score", spying(held_out.score, scored))
    image = noise(12, 150)
    model = make_model("yx", hidden=(), rank=30)  # enough filters to see the voxel itself
    page = Page(sd.write_report(model, "a.html", images=image, labels=image > 50))
    assert page.before("F1 on held-out") > 0.9
    assert len(scored) == 3 and (np.sum(scored, axis=0) == 1).all()
    for a, b in zip(fitted, scored, strict=True):
        assert np.abs(np.subtract.outer(np.nonzero(a)[1], np.nonzero(b)[1])).min() == 5


def test_says_why_there_are_no_scores(make_model, monkeypatch):
    model, image, labels = make_model("yx"), noise(40, 50), np.zeros((40, 50), np.uint8)
    labels[10:14, 10:14] = 1
    page = Page(sd.write_report(model, "a.html", images=image, labels=labels))
    assert "too close together" in page.text and "result" in page.pictures
    monkeypatch.setattr(type(model.classifier), "name", "novel")
    page = Page(sd.write_report(model, "a.html", images=image, labels=image > 50))
    assert "novel classifier is not refitted" in page.text and "F1" not in page.text


def test_overlay_of_a_preview_lies_on_its_own_part_of_the_image(make_model):
    image = noise(3, 60, 70)
    tifffile.imwrite("image.tif", image, photometric="minisblack")
    sd.segment("image.tif", make_model(), "out.zarr", region="1:2,10:40,20:70")
    sd.threshold("out.zarr", 0.4, "cut.zarr")
    for output in ("out.zarr", "cut.zarr"):
        classes = sd.open_image(f"{output}/labels/segmentation").to_numpy()[0]
        page = Page(sd.write_report(output, "a.html"))
        shown = page.pictures["image"][..., 0]
        assert np.corrcoef(shown.ravel(), image[1, 10:40, 20:].ravel())[0, 1] > 0.999
        np.testing.assert_array_equal(page.pictures["overlay"].std(axis=-1) > 0, classes)
        assert page.before("of the voxels are") == pytest.approx(100 * classes.mean(), abs=0.006)
    tifffile.imwrite("image.tif", image[:2])
    page = Page(sd.write_report("out.zarr", "a.html"))
    assert "has changed" in page.text and "overlay" not in page.pictures
    with pytest.raises(sd.InputError, match="not the image"):
        sd.write_report("out.zarr", "a.html", images="image.tif")


def test_a_large_output_is_sampled(make_model, monkeypatch):
    monkeypatch.setattr(sample, "MAX_VOXELS", 20 * 32**2)
    sd.segment(noise(300, 600), make_model("yx"), "out.zarr", chunk=32, shard=(32, 128))
    monkeypatch.setitem(sample._PIECE, 2, 32)
    page = Page(sd.write_report("out.zarr", "a.html"))
    share, error = map(float, re.search(r"class 1 ([\d.]+)% ([\d.]+)%", page.text).groups())
    truth = 100 * sd.open_image("out.zarr/labels/segmentation").to_numpy().mean()
    assert "Estimated from" in page.text and "Level 1, whole" in page.text
    assert 0 < abs(share - truth) < 3 * error < 5


def test_an_unfinished_output_counts_only_what_is_there(make_model):
    model = replace(make_model("yx"), threshold=1e-9)
    done = sd.segment(noise(64, 64), model, "out.zarr", chunk=32, shard=32, part="0/2")
    page = Page(sd.write_report(done, "a.html"))
    assert "output is unfinished" in page.text and "2 of 4 shards finished" in page.text
    assert page.before("of the voxels are") == 100


@pytest.mark.parametrize("name", ["output_v1_done.zarr", "denoise_v1/out.zarr"])
def test_outputs_of_the_first_release(name):
    assert Page(sd.write_report(Path(__file__).parents[2] / "fixtures" / name, "a.html")).pictures


def test_commands(make_model, capsys):
    tifffile.imwrite("image.tif", noise(40, 50))
    make_model("yx").save("model")
    job = ["segment", "image.tif", "--model", "model", "--out", "out.zarr"]
    assert command(*job, "--report", "out.zarr/a.html") == 2
    assert command(*job, "--dry-run", "--report", "a.html") == 0
    assert not Path("out.zarr").exists() and not Path("a.html").exists()
    capsys.readouterr()
    assert command(*job, "--report", "a.html", "--json") == 0
    Path("run.json").write_text(printed := capsys.readouterr().out)
    assert command("report", "out.zarr", "--run", "run.json", "--out", "b.html") == 0
    for name in ("a.html", "b.html"):
        assert f"2,000 voxels in {json.loads(printed)['seconds']:.1f} s" in Page(Path(name)).text
    job = ["denoise", "image.tif", "--sigma", "20", "--out", "clean.zarr", "--report", "c.html"]
    dictionary = sd.Dictionary(np.eye(16).reshape(16, 4, 4))
    dictionary.save("atoms")
    assert command(*job, "--dictionary", "atoms") == 0
    assert "what was removed" in Page(Path("c.html")).text
    assert command("report", "clean.zarr", "--run", "run.json", "--out", "b.html") == 2
    assert "another job" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("mine.html", {}, "never replaced"),
        ("a.txt", {}, "end in .html"),
        (f"{__file__}/a.html", {}, "cannot be created"),
        ("a.html", {"held_out": True}, "takes no held_out"),
        ("a.html", {"images": noise(9, 9)}, "both images and labels"),
        ("a.html", {"images": noise(9, 9), "labels": noise(9, 9) % 3}, r"classes \[2\]"),
        ("a.html", {"images": noise(9, 9, 3), "labels": noise(9, 9) % 2, "axes": "yxc"}, "channel"),
    ],
)
def test_refusals(make_model, out, options, message):
    Path("mine.html").write_text("mine")
    with pytest.raises(sd.InputError, match=message):
        sd.write_report(make_model("yx"), out, **options)
    assert [path.read_text() for path in Path().iterdir()] == ["mine"]
