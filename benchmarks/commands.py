"""Time each command, Python API call and `serve` route, on scans and photographs.

For each modality, a study of the first size is trained once. Then each step that reads new images
runs on a set of each size. The scans are synthetic, and the photographs are from IDRiD's
training set. Other benchmarks time a full search (`search`, `fundus_study`) and the labelling
page (`responsiveness`). `download` and `ui` depend on the network and on MLflow, and are not timed.
"""

import argparse
import json
import shutil
import tempfile
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

import fewsight
from benchmarks.projects import (
    PATIENT_PATTERN,
    generate_scans,
    measure_seconds,
    profile_command,
    run_server,
)
from fewsight.dataset.case import interleave_classes
from pipelines import datasets
from tests.tiny import set_params

PARTS = ("commands", "lifecycle", "api", "routes")
DEFAULT_PARTS = {"scans": PARTS, "photographs": ("commands", "api", "routes")}
DEFAULT_SIZES = {"scans": [40, 200], "photographs": [16, 40]}
MODEL_PATH = "eyes/results/eyes/model.onnx"
INITIALISATION_PATH = "sourced/work/sourced/meta/initialisation.safetensors"
SOURCE_IMAGE_COUNT = 24
GET_ROUTES = ("/", "/model", "/models", "/health", "/metrics", "/openapi.json", "/v2/models/eyes")


@dataclass(frozen=True)
class ImageSet:
    """A directory with a subdirectory per class, whose file names match `PATIENT_PATTERN`."""

    path: Path

    @property
    def options(self):
        return ["--images", self.path, "--patient-pattern", PATIENT_PATTERN]

    def read_dataset(self):
        return fewsight.Dataset.read(self.path, patient_pattern=PATIENT_PATTERN)


def write_image_sets(directory, modality, sizes):
    """Return one `ImageSet` per size. No two share an image or a patient."""
    if modality == "photographs":
        dataset = datasets.load_binary_dataset("idrid", ["2", "3", "4"], ["0", "1"])
        photographs = interleave_classes(dataset.train)
    image_sets = []
    for index, (start, stop) in enumerate(pairwise([0, *accumulate(sizes)])):
        image_sets.append(ImageSet(path := directory / f"images-{index}"))
        numbers = range(start, stop)
        if modality == "scans":
            generate_scans(path, numbers)
            continue
        for number in numbers:  # the names make each photograph its own patient
            case = photographs[number]
            (path / case.label).mkdir(parents=True, exist_ok=True)
            shutil.copy(case.image.file, path / case.label / f"eye-{number}-0.jpeg")
    return image_sets


def time_command(directory, *command):
    return profile_command(directory, *command)["seconds"]


def time_project(directory, study, trial_count):
    project = directory / "eyes"
    yield "init", time_command(directory, "fewsight", "init", "eyes", *study.options)
    set_params(project, search={"trials": trial_count})
    yield "dvc repro", time_command(project, "dvc", "repro")
    yield "dvc repro again", time_command(project, "dvc", "repro")
    yield "upgrade", time_command(project, "fewsight", "upgrade")


def time_commands(directory, site):
    time_fewsight = partial(time_command, directory, "fewsight")
    output = directory / f"{site.path.name}-output"
    output.mkdir()
    predict = ["predict", MODEL_PATH, site.path]
    accept_status_1 = ["sh", "-c", '"$@" || test $? = 1', "sh"]  # it reports drift, not an error
    time_drift = partial(time_command, directory, *accept_status_1, "fewsight", "drift", MODEL_PATH)
    yield "check", time_fewsight("check", *site.options)
    yield "predict", time_fewsight(*predict, "--output", output / "rows.csv")
    yield "predict again", time_fewsight(*predict, "--output", output / "rows.csv")
    yield "predict --heatmaps", time_fewsight(*predict, "--heatmaps", output / "maps")
    yield "drift", time_drift(site.path, "--output", output / "images.html")
    yield "drift of a CSV", time_drift(output / "rows.csv", "--output", output / "rows.html")
    for command, name in (("calibrate", "calibrated.onnx"), ("evaluate", "first")):
        yield command, time_fewsight(command, MODEL_PATH, *site.options, "--output", output / name)
    shutil.copytree(output / "first", output / "second")
    yield "compare", time_fewsight("compare", output / "first", output / "second")


def time_adaptation(directory, study, source):
    """Also register a second version of "eyes", for `time_promotion`."""
    init = ["fewsight", "init", "sourced", *study.options, "--source-images", source.path]
    profile_command(directory, *init)
    set_params(directory / "sourced", meta={"epochs": 1, "ways": 2})
    profile_command(directory / "sourced", "dvc", "repro", "meta-train@sourced")
    adapt = ["adapt", directory / INITIALISATION_PATH, *study.options, "--register", "eyes"]
    yield "adapt --register", time_command(directory / "eyes", "fewsight", *adapt)


def time_promotion(directory, site):
    time_fewsight = partial(time_command, directory / "eyes", "fewsight")
    force = ["--force", "--reason", "benchmark"]
    yield "promote", time_fewsight("promote", "eyes", *site.options, *force)
    yield "rollback", time_fewsight("rollback", "eyes")
    yield "versions", time_fewsight("versions", "eyes")


def time_call(results, name, function, *arguments):
    """Return `name` and the call's seconds, and store its return value in `results`."""
    return name, measure_seconds(lambda: results.update({name: function(*arguments)}))


def time_training_calls(directory, study, trial_count, results):
    dataset = study.read_dataset()
    for name in ("fit", "cross_validate"):
        options = {"folder": directory / name, "search": {"trials": trial_count}}
        yield time_call(results, name, partial(getattr(fewsight, name), **options), dataset)
    yield time_call(results, "Model.save", results["fit"].save, directory / "fit.onnx")
    yield time_call(results, "Result.save", results["cross_validate"].save, directory / "result")


def time_prediction_calls(directory, site, results):
    predictor = fewsight.Predictor(directory / MODEL_PATH)
    yield time_call(results, "Dataset.read", site.read_dataset)
    yield time_call(results, "Model.predict", results["fit"].predict, site.path)
    yield time_call(results, "Model.evaluate", results["fit"].evaluate, results["Dataset.read"])
    yield time_call(results, "Result.compare", results["Model.evaluate"].compare)
    yield time_call(results, "Predictor.predict", predictor.predict, site.path)
    yield time_call(
        results, "detect_drift", fewsight.detect_drift, directory / MODEL_PATH, site.path
    )


def encode_inference_request(contents):
    """Return the arguments of an Open Inference request with one binary tensor of files."""
    data = b"".join(len(content).to_bytes(4, "little") + content for content in contents)
    tensor = {"name": "file", "shape": [len(contents)], "datatype": "BYTES"}
    header = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": len(data)}}]})
    headers = {"Inference-Header-Content-Length": str(len(header))}
    return {"content": header.encode() + data, "headers": headers}


def time_routes(directory, site):
    contents = {file.name: file.read_bytes() for file in site.path.glob("*/*.jpeg")}
    files = [("files", upload) for upload in contents.items()]
    with run_server(directory, "serve", MODEL_PATH) as (_, client):

        def time_request(method, route, **body):
            request = partial(client.request, method, route, **body)
            return f"{method} {route}", measure_seconds(lambda: request().raise_for_status())

        for route in ("/predict", "/predict?format=csv", "/predict?heatmaps=true", "/cards"):
            yield time_request("POST", route, files=files)
        inference_request = encode_inference_request(list(contents.values()))
        yield time_request("POST", "/v2/models/eyes/infer", **inference_request)
        yield time_request("POST", "/skip-reasons", json=list(contents))
        frame_query = {"index": 0, "reading": "{}"}
        yield time_request("POST", "/frames", params=frame_query, content=files[0][1][1])
        for route in GET_ROUTES:
            yield time_request("GET", route)


def time_modality(directory, modality, sizes, parts, trial_count):
    """Yield the name of each group of steps, and a generator of its timings."""
    study, source, *sites = write_image_sets(
        directory, modality, [sizes[0], SOURCE_IMAGE_COUNT, *sizes]
    )
    call_results = {}
    study_name = f"study of {sizes[0]}"
    yield study_name, time_project(directory, study, trial_count)
    if "lifecycle" in parts:
        yield study_name, time_adaptation(directory, study, source)
    if "api" in parts:
        yield study_name, time_training_calls(directory, study, trial_count, call_results)
    for size, site in zip(sizes, sites, strict=True):
        timings = {
            "commands": time_commands(directory, site),
            "lifecycle": time_promotion(directory, site),
            "api": time_prediction_calls(directory, site, call_results),
            "routes": time_routes(directory, site),
        }
        for part in parts:
            yield f"{size} new images", timings[part]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for modality, sizes in DEFAULT_SIZES.items():
        parser.add_argument(
            f"--{modality}", type=int, nargs="*", default=sizes, help="sizes; give none to skip"
        )
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, help="default: all, with lifecycle on scans only"
    )
    parser.add_argument("--trials", type=int, default=3, help="of each search")
    arguments = parser.parse_args()
    results = {"trials": arguments.trials}
    for modality in DEFAULT_SIZES:
        if not (sizes := getattr(arguments, modality)):
            continue
        parts = arguments.parts or DEFAULT_PARTS[modality]
        with tempfile.TemporaryDirectory() as directory:
            steps = time_modality(Path(directory), modality, sizes, parts, arguments.trials)
            for group, timings in steps:
                for name, seconds in timings:
                    print(f"{modality}, {group}, {name}: {seconds:.2f} s", flush=True)
                    results.setdefault(f"{modality}, {group}", {})[name] = round(seconds, 2)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
