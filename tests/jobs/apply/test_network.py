import json

import numpy as np
import pytest
import tifffile

import sepdask as sd

onnx = pytest.importorskip("onnx", reason="needs the onnx extra")
onnxruntime = pytest.importorskip("onnxruntime", reason="needs the onnx extra")

IMAGE = np.random.default_rng(0).integers(0, 10, (3, 72, 88), np.uint8)


def save_network(path, shape, *, pools=True, seed=0, **saving):
    """A 2D network of two logits: a convolution, plus one at a quarter of the resolution."""
    make, rng = onnx.helper, np.random.default_rng(seed)
    arrays = {name: rng.normal(0, 0.1, (2, 1, 3, 3)) for name in ("w", "v")}
    arrays["up"] = np.array([1, 1, 4, 4])
    pool = {"kernel_shape": [2, 2], "strides": [2, 2]}
    nodes = [
        make.make_node("Conv", ["x", "w"], ["fine" if pools else "y"], pads=[1] * 4),
        make.make_node("MaxPool", ["x"], ["half"], **pool),
        make.make_node("AveragePool", ["half"], ["quarter"], **pool),
        make.make_node("Conv", ["quarter", "v"], ["coarse"], pads=[1] * 4),
        make.make_node("Resize", ["coarse", "", "up"], ["wide"]),
        make.make_node("Add", ["fine", "wide"], ["y"]),
    ][: None if pools else 1]
    weights = [onnx.numpy_helper.from_array(a.astype("f4"), n) for n, a in arrays.items()]
    ends = [[make.make_tensor_value_info(n, 1, [1, c, *shape])] for n, c in (("x", 1), ("y", 2))]
    graph = make.make_graph(nodes, "net", *ends, weights)
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, path, **saving)
    return path


def whole_run(path, image):
    session = onnxruntime.InferenceSession(path)
    planes = [session.run(None, {"x": plane[None, None].astype("f4")})[0][0] for plane in image]
    return np.stack(planes, axis=1)


@pytest.mark.parametrize("shape", [["y", "x"], [32, 40]])
def test_pooling_is_anchored_at_the_origin(tmp_path, shape):
    expected = whole_run(save_network(tmp_path / "any.onnx", ["y", "x"]), IMAGE)
    network, region = save_network(tmp_path / "net.onnx", shape), np.s_[:, 3:61, 6:79]
    sd.apply(IMAGE, network, tmp_path / "out", halo=4, shard=(2, 18, 22), region=region, axes="zyx")
    np.testing.assert_allclose(sd.open_image(tmp_path / "out"), expected[:, *region], atol=1e-5)


def test_the_command_equals_the_whole_image_up_to_its_edges(tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("image.tif", image := IMAGE[0, :45, :37])
    save_network("net.onnx", ["y", "x"], pools=False, save_as_external_data=True, size_threshold=0)
    words = "apply image.tif --model net.onnx --halo 1 --out out --shard 16 --activation softmax"
    status, out, err = run(*words.split(), "--json")
    assert status == 0 and json.loads(out)["complete"], err
    odds = np.exp(whole_run("net.onnx", image[None])[:, 0])
    np.testing.assert_allclose(sd.open_image("out"), odds / odds.sum(axis=0), atol=1e-5)
    save_network("net.onnx", ["y", "x"], pools=False, seed=1)
    assert run(*words.split())[0] == 2


def test_a_step_of_a_job_file_on_worker_processes(tmp_path, run):
    tifffile.imwrite(tmp_path / "a.tif", IMAGE[0])
    network = save_network(tmp_path / "net.onnx", ["y", "x"])
    (tmp_path / "job.toml").write_text(
        'version = 1\ninputs = "*.tif"\nmin_age = "0s"\n[cluster]\nworkers = 1\n[[steps]]\n'
        'run = "apply"\nmodel = "net.onnx"\nhalo = 4\nout = "{name}.zarr"\n'
    )
    assert run("run", tmp_path / "job.toml")[0] == 0
    expected = whole_run(network, IMAGE[:1])[:, 0]
    np.testing.assert_allclose(sd.open_image(tmp_path / "a.zarr"), expected, atol=1e-5)


def test_refusals(tmp_path, make_model):
    network = save_network(tmp_path / "net.onnx", [16, 16])
    make_model().save(tmp_path / "model")
    for model, options, message in [
        (network, {"halo": 8}, "leaves nothing"),
        (network, {"halo": 4, "axes": "cyx"}, "takes 1 channels"),
        (tmp_path / "model", {"halo": 1}, "use segment"),
        (tmp_path / "absent.onnx", {"halo": 1}, "does not exist"),
    ]:
        with pytest.raises(sd.InputError, match=message):
            sd.apply(IMAGE, model, tmp_path / "out", **{"axes": "zyx"} | options)
