"""The `compare` stage."""

import shutil
from collections.abc import Sequence
from functools import partial

from fewsight.cross_validation import create_outer_searches, pool_baseline_predictions
from fewsight.dataset.case import Case
from fewsight.evaluation import tables
from fewsight.evaluation.graph_tokens import TokenPredictor
from fewsight.evaluation.label_issues import find_label_issues, format_label_issue_table
from fewsight.evaluation.scores import Scores
from fewsight.files import read_json, write_csv, write_json
from fewsight.fitting import FittedEnsemble, predict_selection_rules
from fewsight.project.study import Study
from fewsight.search.records import RulePredictions, SelectionRecord
from fewsight.search.search import Search


def run_stage(study: Study) -> None:
    """Write the baseline rules' predictions, the out-of-fold predictions and the label issues."""
    search = study.create_search()
    dataset = study.load_cohort()
    scores = Scores.load_json(study.scores_path)
    selection = read_json(study.selection_path)
    fitted = FittedEnsemble.from_search(search, selection["members"])
    out_of_fold_logits = fitted.out_of_fold_logits
    append_traces = partial(
        tables.append_trace_columns,
        dataset=dataset,
        ood_scores=fitted.compute_out_of_fold_ood_scores(),
        model_id=scores.card.model_id,
    )
    if dataset.folds:
        baseline_predictions = pool_baseline_predictions(create_outer_searches(search))
        out_of_fold_table = tables.build_prediction_table(scores, dataset.folds)
    else:
        baseline_predictions = _predict_holdout_rules(study, search, selection, dataset.test)
        out_of_fold_table = append_traces(
            tables.build_out_of_fold_table(dataset, out_of_fold_logits, scores.card.calibration)
        )
    write_json(study.baseline_rules_path, baseline_predictions)
    write_csv(study.out_of_fold_path, out_of_fold_table)
    label_issues = find_label_issues(dataset, out_of_fold_logits, scores.card.calibration)
    write_csv(study.label_issues_path, append_traces(format_label_issue_table(label_issues)))


def _predict_holdout_rules(
    study: Study, search: Search, selection: SelectionRecord, cases: Sequence[Case]
) -> dict[str, RulePredictions]:
    """Return each selection rule's predictions, from any tokens that `evaluate` computed."""
    if not search.recipe.params.uses_tokens:
        return predict_selection_rules(search, selection, cases)
    predictor = TokenPredictor(study.model_path, study.params.compute.device, bulk=True)
    with predictor.cache_tokens(study.test_token_directory):
        predictions = predict_selection_rules(search, selection, cases, predictor)
    shutil.rmtree(study.test_token_directory, ignore_errors=True)
    return predictions
