"""The `evaluate` stage."""

import shutil

from fewsight.dataset.dataset import LABELLED_SPLITS
from fewsight.errors import FewsightError
from fewsight.evaluation import tables
from fewsight.evaluation.graph_tokens import TokenPredictor
from fewsight.evaluation.scores import predict_test_cases
from fewsight.files import read_json, write_csv, write_text
from fewsight.project.study import Study


def run_stage(study: Study) -> None:
    """Score the exported model on the test set, or pool the outer folds' predictions."""
    dataset = study.load_cohort()
    if not dataset.test and not dataset.folds:
        raise FewsightError(
            f'Study "{study.name}" has no test images. Add patients, or raise split.test_fraction.'
        )
    predictor = TokenPredictor(study.model_path, study.params.compute.device, bulk=True)
    positive_class = study.resolve_positive_class(dataset.classes)
    if dataset.folds:
        from fewsight.cross_validation import (  # imports PyTorch
            compute_pooled_scores,
            create_outer_searches,
        )

        target = study.resolve_sensitivity_target(dataset.task)
        scores = compute_pooled_scores(
            create_outer_searches(study.create_search()), predictor.metadata, target, positive_class
        )
    else:
        shutil.rmtree(study.test_token_directory, ignore_errors=True)
        with predictor.cache_tokens(study.test_token_directory):
            predicted_cases = predict_test_cases(predictor, dataset.test)
        scores = predicted_cases.compute_scores(positive_class)
    scores.save_json(study.scores_path)
    background_auroc = read_json(study.shortcuts_path)["background_auroc"]
    metrics = tables.build_metrics(scores, dataset.design, background_auroc, positive_class)
    for name, text in tables.format_result_files(scores, metrics, dataset.folds).items():
        write_text(study.results_directory / name, text)
    write_csv(study.split_table_path, dataset.to_rows(LABELLED_SPLITS))
    tables.write_plots(study.plots_directory, scores)
