"""The manifests and the image definitions, as far as they can be checked without a cluster."""

import copy
import os
import re
import tomllib
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml

from sepdask.batch.reading import read_job_file
from sepdask.cluster.launch.spec import SchedulerSpec

ROOT = Path(__file__).parents[2]
KUBERNETES = "1.31"  # the first in which podFailurePolicy is stable
MANIFESTS = {
    document["kind"]: document
    for path in sorted((ROOT / "deploy/kubernetes").glob("*.yaml"))
    for document in yaml.safe_load_all(path.read_text())
}
JOB = "spec.jobTemplate.spec"
PODS = [
    ("DaskCluster", "spec.worker.spec"),
    ("DaskCluster", "spec.scheduler.spec"),
    ("CronJob", f"{JOB}.template.spec"),
]


def at(document, path):
    for key in path.split("."):
        document = document[int(key) if key.isdigit() else key]
    return document


def closed(schema):
    """The API server drops the unknown fields of a custom resource, so make them errors."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {name: closed(s) for name, s in schema["properties"].items()}
        schema.setdefault("additionalProperties", False)
    if "items" in schema:
        schema["items"] = closed(schema["items"])
    if schema.get("format") == "int-or-string" or schema.get("x-kubernetes-int-or-string"):
        schema["type"] = ["integer", "string"]
    return schema


@pytest.fixture(scope="module")
def operator_schema():
    folder = os.environ.get("SEPDASK_OPERATOR")
    if not folder:
        pytest.skip("pip install --no-deps --target DIR dask-kubernetes; set SEPDASK_OPERATOR=DIR")
    [path] = Path(folder).glob("dask_kubernetes/**/crds/daskcluster.yaml")
    definition = yaml.load(path.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))["spec"]
    [version] = definition["versions"]
    assert MANIFESTS["DaskCluster"]["apiVersion"] == f"{definition['group']}/{version['name']}"
    schema = closed(version["schema"]["openAPIV3Schema"])
    schema["properties"] |= {"apiVersion": {}, "kind": {}, "metadata": {"type": "object"}}
    return schema


@pytest.fixture
def validate(request):
    def check(document):
        if document["kind"] == "DaskCluster":
            schema = request.getfixturevalue("operator_schema")
            jsonschema.Draft4Validator(schema).validate(document)
        else:
            kubernetes_validate.validate(document, KUBERNETES, strict=True)

    return check


@pytest.mark.parametrize("kind", MANIFESTS)
def test_each_manifest_passes_its_strict_schema(validate, kind):
    validate(MANIFESTS[kind])


@pytest.mark.parametrize(
    ("kind", "path", "key", "value"),
    [
        ("DaskCluster", "spec.worker", "replicas", "many"),
        ("DaskCluster", "spec.worker", "replica", 3),
        ("DaskCluster", "spec.worker.spec.containers.0", "resource", {}),
        ("DaskCluster", "spec.scheduler.service.ports.0", "port", "comm"),
        ("CronJob", "spec", "schedul", "@daily"),
        ("CronJob", f"{JOB}.podFailurePolicy.rules.0.onExitCodes", "values", 75),
        ("NetworkPolicy", "spec.ingress.0", "form", []),
        ("ConfigMap", "data", "job.toml", {"version": 1}),
    ],
)
def test_a_planted_fault_fails_validation(validate, kind, path, key, value):
    document = copy.deepcopy(MANIFESTS[kind])
    at(document, path)[key] = value
    with pytest.raises(jsonschema.ValidationError):
        validate(document)


def test_the_pods_are_valid_unprivileged_and_limited_and_share_one_image(validate):
    specs = [at(MANIFESTS[kind], path) for kind, path in PODS]
    for spec in specs:
        validate({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec})
        [container] = spec["containers"]
        assert spec["securityContext"]["runAsNonRoot"]
        assert container["resources"]["limits"]["memory"]
        assert {m["name"] for m in container["volumeMounts"]} == {
            v["name"] for v in spec["volumes"]
        }
    assert len({spec["containers"][0]["image"] for spec in specs}) == 1


def test_the_job_names_the_service_that_the_operator_makes():
    job = tomllib.loads(MANIFESTS["ConfigMap"]["data"]["job.toml"])
    cluster = MANIFESTS["DaskCluster"]
    name, port = at(cluster, "metadata.name"), at(cluster, "spec.scheduler.service.ports.0.port")
    assert job["cluster"]["scheduler"] == f"tcp://{name}-scheduler:{port}"


def test_the_images_get_the_files_and_the_extras_that_the_package_has():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    docker, apptainer = ((ROOT / "deploy" / n).read_text() for n in ("Dockerfile", "sepdask.def"))
    needed = {"pyproject.toml", project["readme"], "sepdask"}
    assert set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M)) == needed
    assert set(re.findall(r"^ +(\S+) /opt/sepdask/\1$", apptainer, re.M)) == needed
    for text in (docker, apptainer):
        [extras] = re.findall(r"/opt/sepdask\[(.+)\]", text)
        assert set(extras.split(",")) <= project["optional-dependencies"].keys()


def test_the_job_file_is_one_that_sepdask_runs(tmp_path, make_model):
    # Reading a job file opens its model, so a folder stands in for the bucket.
    text = MANIFESTS["ConfigMap"]["data"]["job.toml"].replace("s3://bucket", str(tmp_path))
    (tmp_path / "models").mkdir()
    make_model().save(tmp_path / "models/vessels.model")
    path = tmp_path / "job.toml"
    path.write_text(text)
    job = read_job_file(path)
    assert isinstance(job.cluster, SchedulerSpec)
    assert len(job.steps) == 1
