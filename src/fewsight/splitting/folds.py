"""Stratified group k-fold assignment."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from fewsight.dataset.case import Case
from fewsight.errors import FewsightError
from fewsight.splitting.groups import MIN_TRAIN_GROUPS, GroupIndex


def assign_validation_folds(cases: Sequence[Case], fold_count: int, seed: int) -> list[list[int]]:
    """Return the case indices of each validation fold. The trials of a search rotate over them.

    If a class has too few patients for every fold, its patients appear in several folds, so that
    a rare class does not reduce the training data of the other classes.

    Args:
        cases: The training cases.
        fold_count: The maximum number of folds.
        seed: The random seed.
    """
    group_index = GroupIndex(cases, "fold", seed)
    groups_by_class = group_index.groups_by_class
    rarest_class, rarest_groups = next(iter(groups_by_class.items()), ("", []))
    if len(rarest_groups) < 2:
        raise FewsightError(
            f'Two folds need two training patients per class; class "{rarest_class}" has '
            f"{len(rarest_groups)}."
        )
    fold_count = min(fold_count, max(map(len, groups_by_class.values())))
    builder = _FoldBuilder(group_index, fold_count, min_train_groups=1)
    builder.assign_remaining_groups()
    for label, groups in groups_by_class.items():
        for fold in range(fold_count):
            if builder.case_counts[fold][label]:
                continue
            for group in sorted(groups, key=builder.use_counts.__getitem__):
                if builder.add_group(group, [fold]):
                    break
    return [
        [index for index, case in enumerate(cases) if case.group in fold_groups]
        for fold_groups in builder.fold_groups
        if fold_groups
    ]


def assign_outer_folds(
    cases: Sequence[Case], fold_count: int, seed: int, previous_folds: Mapping[str, int]
) -> dict[str, int]:
    """Return the zero-based test fold of each group.

    A group gets no fold if holding it out would leave too few training groups in any class.

    Args:
        cases: The labelled cases.
        fold_count: The number of folds.
        seed: The random seed.
        previous_folds: Assignments from earlier runs, which are kept. New groups balance the folds.
    """
    group_index = GroupIndex(cases, "outer", seed)
    builder = _FoldBuilder(group_index, fold_count, MIN_TRAIN_GROUPS)
    for group in sorted(previous_folds.keys() & group_index.sort_keys.keys()):
        builder.add_group(group, [previous_folds[group]])
    builder.assign_remaining_groups()
    return dict(
        sorted((group, fold) for fold, groups in enumerate(builder.fold_groups) for group in groups)
    )


class _FoldBuilder:
    """A partial assignment of groups to folds, with per-class counts for each fold."""

    def __init__(self, group_index: GroupIndex, fold_count: int, min_train_groups: int) -> None:
        self.group_index = group_index
        self.min_train_groups = min_train_groups
        self.fold_groups: list[set[str]] = [set() for _ in range(fold_count)]
        self.case_counts: list[Counter[str]] = [Counter() for _ in range(fold_count)]
        self.group_counts: list[Counter[str]] = [Counter() for _ in range(fold_count)]
        self.use_counts: Counter[str] = Counter()  # group -> the number of folds that contain it

    def add_group(self, group: str, candidate_folds: Iterable[int]) -> bool:
        """Add `group` to the first candidate fold that can hold it out. Return True on success."""
        for fold in candidate_folds:
            if self.group_index.can_hold_out(group, self.group_counts[fold], self.min_train_groups):
                class_counts = self.group_index.class_counts[group]
                self.fold_groups[fold].add(group)
                self.case_counts[fold] += class_counts
                self.group_counts[fold].update(class_counts.keys())
                self.use_counts[group] += 1
                return True
        return False

    def assign_remaining_groups(self) -> None:
        """Add each unassigned group to the fold that has the fewest groups of its class."""
        for label, groups in self.group_index.groups_by_class.items():
            for group in groups:
                if self.use_counts[group]:
                    continue
                classes = self.group_index.class_counts[group]
                loads = [
                    (group_counts[label], sum(counts[name] for name in classes), counts.total())
                    for group_counts, counts in zip(
                        self.group_counts, self.case_counts, strict=True
                    )
                ]
                self.add_group(group, sorted(range(len(loads)), key=loads.__getitem__))
