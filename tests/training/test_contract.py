"""The contract of every recipe, including that test data never influences a model."""

import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from scipy.special import softmax

from fewsight import Dataset, Predictor
from fewsight.batch.csv_output import write_prediction_csv
from fewsight.cli import main
from fewsight.config.fit import FitParams
from fewsight.config.project import ProjectParams
from fewsight.config.recipes import ComputeParams, RecipeParams
from fewsight.data import phantoms
from fewsight.dataset.dataset import SplitDataset
from fewsight.errors import FewsightError
from fewsight.export import graph, quantization
from fewsight.features.backbones import BackboneSpec
from fewsight.fitting import FittedEnsemble, create_search
from fewsight.project.study import open_studies
from fewsight.training.recipe import Recipe
from fewsight.validation.preparation import infer_image_properties
from tests import tiny
from tests.export.cuda import CAN_INSPECT_PLACEMENT, find_cpu_fallbacks
from tests.images import create_texture_image
from tests.report.oracles import check_methods
from tests.tiny import run_stages

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("reuse_sessions")]

MODEL_PATH = Path("results/eyes/model.onnx")
FINETUNE_PARAMS = {"size": 32, "epochs": 2, "batch": 8, "pretrained": False}
RECIPES = {
    "tokens": ("tokens", {}),
    "augmented views": ("tokens", {"tokens": tiny.TOKENS_PARAMS | {"views": 3, "crop": False}}),
    "conv4 from MAML++": ("finetune", {"finetune": FINETUNE_PARAMS | {"model": "conv4"}}),
    "pretrained timm CNN": ("finetune", {"finetune": FINETUNE_PARAMS | {"model": "test_resnet"}}),
    "timm transformer": ("finetune", {"finetune": FINETUNE_PARAMS | {"model": "test_vit"}}),
    "maml on tokens": ("maml", {"maml": {"epochs": 2, "tasks": 1}}),
    "maml on conv4": ("maml", {"maml": {"epochs": 2, "tasks": 1, "network": "conv4", "size": 32}}),
}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(scope="module")
def synthetic_data(tmp_path_factory, backbone_weights):
    return tiny.write_synthetic_images(tmp_path_factory.mktemp("synthetic") / "eyes")


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    """One feature cache, since most tests embed the same images with the same backbone."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def project(synthetic_data, cache_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(".cache").symlink_to(cache_directory)
    shutil.copytree(synthetic_data, "data/eyes")
    tiny.copy_empty_store(tmp_path)


def write_params(recipe="tokens", **sections):
    study = {"recipe": recipe, "data": {"patient_pattern": tiny.PATIENT_PATTERN}}
    small = {
        "tokens": tiny.TOKENS_PARAMS,
        "meta": tiny.META_PARAMS,
        "search": {"trials": 3, "folds": 2},
    }
    small["split"] = {"design": "holdout"}
    Path("params.yaml").write_text(
        ProjectParams(studies={"eyes": study}, **small | sections).model_dump_json()
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("name", RECIPES)
def test_exported_graph_matches_selected_ensemble(name, device):
    recipe, sections = RECIPES[name]
    write_params(recipe, **sections, compute={"precision": "float32", "device": device})
    run_stages()
    search = open_studies()[0].create_search()
    assert search.initialisation_path.exists()
    cases = search.dataset.labelled
    fitted = FittedEnsemble.from_search(
        search, tiny.read_json_file("work/eyes/selection.json")["members"]
    )
    members = softmax(
        fitted.compute_member_logits(cases).numpy() + Predictor(MODEL_PATH, "cpu").metadata.offsets,
        axis=2,
    )
    predictions = Predictor(MODEL_PATH, "cpu").predict(case.image.file for case in cases)
    exported = np.array([[*prediction.probabilities.values()] for prediction in predictions])
    np.testing.assert_allclose(exported, members.mean(0), atol=2e-3)  # too few to calibrate
    labels = np.array(
        [search.dataset.classes.index(prediction.label) for prediction in predictions]
    )
    assert (labels != members.mean(0).argmax(1)).sum() <= 1
    assert all(
        prediction.heatmap.ndim == 2 and 0 <= prediction.heatmap.min() <= 1
        for prediction in predictions
    )
    assert not (CAN_INSPECT_PLACEMENT and find_cpu_fallbacks(MODEL_PATH))
    if device == "cpu":  # the device makes no difference to the report
        run_stages("validate", "compare", "report")
        check_methods(MODEL_PATH.parent)


@needs_gpu
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("auto", 1e-3), ("float16", 0.01), ("int8", 0.05)]
)
def test_cuda_predictions_match_cpu(precision, tolerance):
    write_params(export={"precision": precision})
    run_stages()
    cpu, cuda = (
        Predictor(MODEL_PATH, device).predict("data/eyes/images") for device in ("cpu", "cuda")
    )
    for first, second in zip(cpu, cuda, strict=True):
        assert first.probabilities == pytest.approx(second.probabilities, abs=tolerance)


def test_backbone_is_quantized_only_if_predictions_agree(monkeypatch):
    write_params(compute={"device": "cpu"})
    run_stages()
    quantized = Predictor(MODEL_PATH, "cpu")
    size = MODEL_PATH.stat().st_size
    monkeypatch.setattr(quantization, "RANGE_HEADROOM", 0.01)  # nearly every value is clipped
    run_stages("export")
    exact = Predictor(MODEL_PATH, "cpu")
    assert (quantized.metadata.provenance["bits"], exact.metadata.provenance.get("bits")) == (
        8,
        None,
    )
    assert size < 0.7 * MODEL_PATH.stat().st_size
    unseen = (predictor.predict("data/eyes/source") for predictor in (quantized, exact))
    for first, second in zip(*unseen, strict=True):
        assert first.probabilities == pytest.approx(second.probabilities, abs=0.03)


def test_file_precision_depends_only_on_export_section(capsys):
    write_params(compute={"device": "cpu", "precision": "float32"})
    run_stages()
    exact = Predictor(MODEL_PATH, "cpu")
    size = MODEL_PATH.stat().st_size
    for precision, bits in {"float16": 16, "int8": 8}.items():
        write_params(
            compute={"device": "cpu", "precision": "float32"}, export={"precision": precision}
        )
        run_stages("export")
        assert Predictor(MODEL_PATH, "cpu").metadata.provenance["bits"] == bits
        assert MODEL_PATH.stat().st_size < 0.8 * size
        assert not (CAN_INSPECT_PLACEMENT and find_cpu_fallbacks(MODEL_PATH))
        write_prediction_csv(
            Predictor(MODEL_PATH, "cpu"), [Path("data/eyes/source")], io.StringIO(), None, exact
        )
        assert "agrees with" in capsys.readouterr().err.partition("Research use")[2]
    run = exact.run_graph
    exact.run_graph = lambda batch: run(255 - batch)
    write_prediction_csv(
        Predictor(MODEL_PATH, "cpu"), [Path("data/eyes/source")], io.StringIO(), None, exact
    )
    assert "DISAGREES" in capsys.readouterr().err


def test_untagged_backbone_resolves_to_default_repository():
    spec = BackboneSpec.from_name("vit_tiny_patch16_224", None, None, None)
    assert spec.repository == "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "vit_small_patch16_dinov3"])
def test_timm_backbone_matches_timm_tokens_and_exports(name):
    torch.manual_seed(0)
    model = timm.create_model(name, img_size=64, num_classes=0).eval()
    save_file(model.state_dict() | {"decoder.weight": torch.zeros(1)}, "local.safetensors")
    backbone_params = {
        "trunk": name,
        "weights": "local.safetensors",
        "mean": [0.2] * 3,
        "std": [0.4] * 3,
    }
    write_params(
        tokens=tiny.TOKENS_PARAMS | backbone_params | {"size": 64}, meta={"method": "none"}
    )
    run_stages()
    images = torch.randint(256, (2, 64, 64, 3))
    pixels = ((images / 255 - 0.2) / 0.4).permute(0, 3, 1, 2)
    [expected] = model.forward_intermediates(pixels, [1], output_fmt="NLC", intermediates_only=True)
    [actual] = (
        open_studies()[0]
        .create_search()
        .recipe.architecture.backbone.build_backbone([2], 64)(images)
    )
    expected = torch.nn.functional.layer_norm(expected, expected.shape[-1:], eps=1e-6)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert "bits" not in Predictor(MODEL_PATH).metadata.provenance
    save_file(
        {k: v for k, v in model.state_dict().items() if "1.mlp" not in k}, "local.safetensors"
    )
    assert main(["stage", "embed", "eyes"]) == 1


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ({"space": {"block": [13]}}, "goes up to 12"),
        ({"size": 100}, "multiple of this backbone's 14 px"),
        ({"trunk": "vit_smal_patch14_dinov2"}, 'Did you mean "vit_small_patch14_dinov2'),
        ({"trunk": "resnet18"}, "not a plain vision transformer"),
    ],
)
def test_invalid_backbone_parameters_are_named_in_error(tokens, message):
    with pytest.raises(FewsightError, match=message):
        create_search(SplitDataset(task=None, train=[]), FitParams(tokens=tokens))


@pytest.mark.parametrize(
    ("modality", "image_size", "configured_size", "size"),
    [("fundus", 890, None, 448), ("fundus", 300, None, 224), ("bscan", 496, None, 224),
     ("fundus", 890, 112, 112)],
)  # fmt: skip
def test_high_resolution_fundus_images_use_larger_input(
    modality, image_size, configured_size, size
):
    images = [create_texture_image(seed, image_size) for seed in range(2)]
    table = pd.DataFrame({"image": images, "label": ["a", "b"]})
    dataset = infer_image_properties(
        SplitDataset.from_dataset(
            Dataset.from_frame(table, one_per_patient=True, image_kind=modality)
        )
    )
    assert (
        create_search(dataset, FitParams(tokens={"size": configured_size})).recipe.architecture.size
        == size
    )


@pytest.mark.parametrize(("labelled", "min_views", "max_views"), [(127, 2, 2), (5000, 1.05, 1.5)])
def test_large_study_widens_only_some_scans(labelled, min_views, max_views, tmp_path):
    cases = Dataset.read("data/eyes/images", patient_pattern=tiny.PATIENT_PATTERN).labelled
    tokens = Recipe(RecipeParams(), ComputeParams(), tmp_path, labelled, "bscan").architecture
    jobs = tokens.plan_embedding_jobs(cases, training=True)
    assert min_views <= np.mean([len(views) for _, views in jobs]) <= max_views


def test_search_starts_from_initialisation():
    curves = []
    for method in ("maml++", "none"):
        write_params(meta=tiny.META_PARAMS | {"method": method})
        run_stages("catalog", "split", "meta_train", "search")
        curves.append(tiny.read_json_file("work/eyes/trials/000.json")["train_loss"])
    assert curves[0] != curves[1]


def test_changing_test_labels_leaves_model_file_identical():
    phantoms.write_set(Path("other"), "oct", 1, 3, 3)
    classes = phantoms.TARGET_CLASSES
    models = []
    scores = []
    write_params()
    Path(".cache").unlink()
    for shift in (0, 1):
        for directory in ("work", "results", ".cache", "data/eyes/test"):
            shutil.rmtree(directory, ignore_errors=True)
        for number, file in enumerate(sorted(Path("other/images").glob("*/*.png"))):
            directory = Path("data/eyes/test", classes[classes.index(file.parent.name) - shift])
            directory.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, directory / f"x-p{7000 + number}-1.png")
        run_stages()
        models.append(MODEL_PATH.read_bytes())
        scores.append(tiny.read_json_file("results/eyes/metrics.json")["auroc"])
    assert models[0] == models[1]
    assert scores[0] != scores[1]


def test_stages_before_evaluation_do_not_read_test_images():
    Path(".cache").unlink()  # a cached image would not be read
    write_params()
    run_stages("catalog", "split")
    for case in tiny.read_json_file("work/eyes/cohort.json")["test"]:
        Path(case["images"][0]["file"]).unlink()
    run_stages("embed", "meta_train", "search", "select", "export", "shortcuts")
    assert main(["stage", "evaluate", "eyes"]) == 1


def draw_scan(label, number):
    scan = phantoms.draw_oct("NORMAL", number)[0].copy()
    if label == "spot":
        scan[90:120, 60 + 5 * (number % 20) :][:, :30] = 225
    return scan


def write_imbalanced_dataset(common, rare):
    """Write scans in which the rare class has a bright spot, with one patient per scan."""
    shutil.rmtree("data/eyes")
    for number in range(common + rare):
        label = "plain" if number < common else "spot"
        Path("data/eyes/images", label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(draw_scan(label, number)).save(
            f"data/eyes/images/{label}/x-p{number}-1.png"
        )


def test_rare_class_is_detected_at_twenty_to_one_imbalance():
    write_imbalanced_dataset(180, 9)
    write_params(tokens=tiny.TOKENS_PARAMS | {"space": {"block": [3, 4]}})
    run_stages()
    new = ["plain", "spot"] * 40  # the project's own test set has only three of the rare class
    predictions = Predictor(MODEL_PATH).predict(
        [draw_scan(label, 200 + n) for n, label in enumerate(new)]
    )
    assert (
        np.mean(
            [prediction.label == label for prediction, label in zip(predictions, new, strict=True)]
        )
        >= 0.8
    )


def test_target_sensitivity_is_deployed_as_threshold():
    for label in ("DME", "CNV"):
        shutil.rmtree(f"data/eyes/images/{label}")
    write_params(export={"sensitivity": 0.8, "positive": "drusen"})
    run_stages()
    predictor = Predictor(MODEL_PATH)
    point = predictor.metadata.operating_point
    predictions = predictor.predict("data/eyes/source")
    assert point.positive == "DRUSEN"
    for prediction in predictions:
        assert (prediction.label == "DRUSEN") == (
            prediction.probabilities["DRUSEN"] >= point.threshold
        )
    assert point.threshold != 0.5


def test_graph_that_disagrees_with_pytorch_is_rejected_and_old_file_kept(monkeypatch, capsys):
    write_params()
    run_stages()
    before = MODEL_PATH.read_bytes()
    trace = graph._trace_to_onnx

    def trace_miscalibrated(inference_graph, *arguments):
        inference_graph.constants[0][0, 0] /= 2  # the temperature
        model = trace(inference_graph, *arguments)
        inference_graph.constants[0][0, 0] *= 2
        return model

    monkeypatch.setattr(graph, "_trace_to_onnx", trace_miscalibrated)
    assert main(["stage", "export", "eyes"]) == 1
    assert "disagrees with PyTorch on probabilities" in capsys.readouterr().err
    assert MODEL_PATH.read_bytes() == before


def test_unknown_timm_model_error_suggests_closest_name():
    write_params("finetune", finetune={"model": "resnet18.a1_in1"})
    run_stages("catalog", "split")
    with pytest.raises(FewsightError, match=r'Did you mean "resnet18\.a1_in1k"'):
        open_studies()[0].create_search()
