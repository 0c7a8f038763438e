"""The comparison of selection rules, and the coverage of the label check."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import fewsight
from fewsight import Predictor, api, fitting
from fewsight.config.fit import ExportParams
from fewsight.evaluation.graph_tokens import TokenPredictor
from fewsight.evaluation.label_issues import (
    format_label_issue_table,
    read_disputed_labels,
    read_label_issues,
)
from fewsight.evaluation.scores import predict_test_cases
from fewsight.files import read_json, write_csv, write_json
from fewsight.inference.metadata import ModelMetadata
from fewsight.project.stages import evaluate, report
from tests import tiny
from tests.evaluation.toy_study import write_study


@pytest.fixture(scope="module")
def model(tmp_path_factory, backbone_weights):
    """Two trials that validate on two of three folds, under a rule that no baseline has."""
    images = tiny.write_synthetic_images(tmp_path_factory.mktemp("rules")) / "images"
    return fewsight.fit(
        fewsight.Dataset.read(images, patient_pattern=tiny.PATIENT_PATTERN),
        tokens=tiny.TOKENS_PARAMS,
        search={"trials": 2, "folds": 3},
        select={"rule": "first_best"},
        split={"design": "holdout"},
        compute={"device": "cpu"},
    )


@pytest.mark.slow
def test_rule_table_has_no_second_score_for_the_deployed_rule(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = write_study()
    rules = read_json(study.work_directory / "rivals.json")
    rules["window, vote"]["predicted"][:12] = [1] * 12  # PyTorch differs from the exported file
    write_json(study.work_directory / "rivals.json", rules)
    evaluate.run_stage(study)
    report.run_stage(study)

    page = (study.results_directory / "report.html").read_text("utf-8")
    table = re.search(r'"Selection rules" tabindex.*?<tbody>(.*?)</tbody>', page, re.S)[1]
    assert "%" not in table
    assert re.findall(r'class="value">(.*?)<', table)[0] == "+23.3"  # 14 more of 60 are correct


@pytest.mark.slow
def test_deployed_rule_is_predicted_like_its_baselines(model):
    cases = model.data.test
    rules = fitting.predict_selection_rules(model._search, model._selection, cases)
    (deployed,) = (rule for rule in rules.values() if rule["is_deployed"])
    expected = model._fitted.predict_cases(cases)
    assert deployed["predicted"] == expected.label.tolist()
    assert np.allclose(deployed["probabilities"], expected.probabilities, atol=1e-5)


@pytest.mark.slow
def test_rules_reuse_the_tokens_of_the_test_run_and_do_not_depend_on_them(
    model, tmp_path, monkeypatch
):
    cases = model.data.test
    predictor = model._predictor
    predict_rules = partial(
        fitting.predict_selection_rules, model._search, model._selection, cases, predictor
    )
    with predictor.cache_tokens(tmp_path / "empty"):
        uncached_rules = predict_rules()
    with predictor.cache_tokens(tmp_path / "filled"), monkeypatch.context() as patch:
        predictions = predict_test_cases(predictor, cases).predictions
        patch.setattr(predictor, "run_graph", None)
        patch.setattr(model._search.recipe.architecture, "cache_inputs", None)
        rules = predict_rules()
    assert rules == uncached_rules

    plain_predictions = Predictor(model._onnx_path, "cpu").predict(c.image.file for c in cases)
    expected = [prediction.probabilities for prediction in plain_predictions]
    assert [prediction.probabilities for prediction in predictions] == expected
    (deployed,) = (rule for rule in rules.values() if rule["is_deployed"])
    assert np.allclose(deployed["probabilities"], [[*row.values()] for row in expected], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("export", "expected"), [({}, 1), ({"decision": "vote"}, 0)])
def test_mean_probability_decides_unless_the_vote_is_configured(model, export, expected):
    params = model._search.params.model_copy(update={"export": ExportParams(**export)})
    search = replace(model._search, params=params)
    fitted = fitting.FittedEnsemble.from_search(search, model._selection["members"])
    calibration = ModelMetadata.from_json(fitted.build_metadata("eyes").to_json()).calibration
    # Two members narrowly prefer class 0, and the third is certain of class 1.
    probabilities = torch.tensor([[[0.5, 0.4, 0.05, 0.05]]] * 2 + [[[0.01, 0.97, 0.01, 0.01]]])
    logits = probabilities.log() - torch.tensor(calibration.offsets)
    assert search.dataset.task.decide_cases(logits, calibration).label.tolist() == [expected]


@pytest.mark.slow
def test_label_issues_list_every_training_case(model, tmp_path):
    cases = model.data.labelled
    validated = {cases[i].path for trial in model._search.trials.values() for i in trial.validation}
    unvalidated = {case.path for case in cases} - validated
    assert unvalidated

    table = model.suspects
    assert set(table.path[table.suspicion.notna()]) == validated
    assert set(table.path[table.note == "no trial validated on this case"]) == unvalidated
    path = tmp_path / "suspects.csv"
    write_csv(path, format_label_issue_table(model._label_issues))
    assert read_label_issues(path) == model._label_issues
    assert unvalidated.isdisjoint(row.path for row in read_disputed_labels(path))


@pytest.mark.slow
def test_configured_device_reaches_evaluation(model, tmp_path, monkeypatch):
    devices = []

    def create_predictor(path, device="auto", **options):
        devices.append(device)
        return TokenPredictor(path, device, **options)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(api, "TokenPredictor", create_predictor)
    monkeypatch.setattr(evaluate, "TokenPredictor", create_predictor)
    monkeypatch.delitem(vars(model), "_predictor", raising=False)  # cached by an earlier test
    model.evaluate()
    study = write_study(patients=2, compute={"device": "cpu"})
    evaluate.run_stage(study)
    assert devices == ["cpu", "cpu"]
