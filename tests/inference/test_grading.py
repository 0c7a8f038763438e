"""The frame exclusion rule, on assessments alone."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewsight.imaging.decoding import DecodeOptions
from fewsight.imaging.preprocessing import Preprocessing
from fewsight.imaging.quality import TRUNCATED_DEFECT, ImageQuality
from fewsight.inference.frames import FrameOrigin
from fewsight.inference.grading import FrameAssessment, select_frames
from fewsight.inference.metadata import ModelMetadata
from fewsight.tasks import MulticlassTask, OrdinalTask


def make_metadata(task="classes", classes=("healthy", "lesion"), is_filtered=True):
    return ModelMetadata(
        study="",
        task=task,
        classes=list(classes),
        members=1,
        preprocessing=Preprocessing(),
        image_kind="bscan",
        reading=DecodeOptions(screened=is_filtered),
    )


def make_volume(*frames):
    """Each frame is (OOD score, positive classes, view, defect); the last three are optional."""
    defaults = ((), "bscan", None)
    volume = []
    for index, (unfamiliarity, *given_values) in enumerate(frames):
        positive_classes, view, defect = (*given_values, *defaults[len(given_values) :])
        volume.append(
            FrameAssessment(
                name=f"v#{index + 1}",
                unfamiliarity=unfamiliarity,
                positive_classes=tuple(positive_classes),
                quality=ImageQuality(view=view, defect=defect),
                origin=FrameOrigin("v", index, len(frames)),
            )
        )
    return volume


HEALTHY = (0.5,)
OPAQUE = (2.0, ["lesion"], "en face")


@pytest.mark.parametrize(
    ("frames", "excluded", "is_gradable"),
    [
        ([OPAQUE, *[HEALTHY] * 4], [0], True),  # a localiser page
        ([HEALTHY, OPAQUE, HEALTHY, HEALTHY], [1], True),
        ([*[HEALTHY] * 3, OPAQUE, OPAQUE, *[HEALTHY] * 3], [3, 4], False),  # opaque media
        ([OPAQUE] * 4, [0, 1, 2, 3], False),  # photographs
        ([HEALTHY, (0.5, [], "en face"), HEALTHY], [], True),  # in distribution
        ([HEALTHY, (0.5, ["lesion"], "bscan", TRUNCATED_DEFECT), HEALTHY], [1], False),
        ([HEALTHY, (0.5, ["lesion"], None, "unlit"), HEALTHY], [1], True),
        ([HEALTHY, (np.nan,), HEALTHY], [1], True),
        ([(0.9,), (1.1,), (1.2,), (1.3,), (2.5,)], [4], True),  # another scanner
        ([(2.0,), (2.2,), (2.4,)], [], True),
        ([HEALTHY, (2.0,), (2.2,), (2.4,)], [1, 2, 3], False),
    ],
)
def test_exclusions_and_gradability_of_a_negative_volume(frames, excluded, is_gradable):
    selection = select_frames(make_volume(*frames), make_metadata())
    assert list(selection.exclusions) == excluded
    assert (selection.find_ungradable_reason([], make_metadata()) is None) == is_gradable


@pytest.mark.parametrize(
    ("task", "reported", "suspected", "is_gradable"),
    [
        ("classes", ["b"], "c", True),
        ("grades", ["b"], "c", False),
        ("grades", ["c"], "b", True),
        ("findings", ["b"], "c", False),
        ("findings", ["b", "c"], "c", True),
    ],
)
def test_result_that_understates_an_excluded_frame_is_ungradable(
    task, reported, suspected, is_gradable
):
    metadata = make_metadata(task, ["none", "b", "c"])
    selection = select_frames(make_volume(HEALTHY, (2.0, [suspected]), HEALTHY), metadata)
    assert selection.exclusions[1].reason == f"out of distribution, possible {suspected}"
    assert (selection.find_ungradable_reason(reported, metadata) is None) == is_gradable


def test_unfiltered_model_excludes_an_in_distribution_localiser_page():
    metadata = replace(make_metadata(is_filtered=False), image_kind=None)  # as in format 1
    selection = select_frames(make_volume((0.5, ["lesion"], "en face"), HEALTHY, HEALTHY), metadata)
    assert (selection.usable, selection.exclusions[0].reason) == ([1, 2], "not a B-scan")


FRAMES = st.tuples(
    st.floats(0, 3),
    st.sampled_from([(), ("lesion",)]),
    st.sampled_from(["bscan", "bscan", "en face", None]),
    st.sampled_from([None, None, None, "blank", "unlit"]),
)


@given(st.lists(FRAMES, min_size=1, max_size=12), st.booleans())
def test_selection_invariants(frames, is_filtered):
    metadata = make_metadata(is_filtered=is_filtered)
    volume = make_volume(*frames)
    selection = select_frames(volume, metadata)
    assert sorted([*selection.usable, *selection.exclusions]) == list(range(len(volume)))
    usable = [volume[index] for index in selection.usable]
    assert all(frame.quality.defect != "blank" for frame in usable)
    assert selection.is_shifted or all(frame.unfamiliarity <= 1 for frame in usable)
    for frame in usable:  # `CaseAccumulator` keeps only the pixels of each stratum's lowest
        stratum = [other for other in volume if other.stratum == frame.stratum]
        assert min(stratum, key=lambda other: other.unfamiliarity) in usable
    has_diseased_scan = any(
        frame.positive_classes and frame.quality.view != "en face" and not frame.quality.defect
        for frame in volume
    )
    if has_diseased_scan and not any(frame.positive_classes for frame in usable):
        assert selection.find_ungradable_reason([], metadata)


def test_key_frame_follows_the_reported_class_or_the_expected_grade():
    probabilities = np.array([[0.05, 0.95, 0.0], [0.3, 0.0, 0.7], [0.9, 0.05, 0.05]])
    classes = ["none", "b", "c"]
    assert MulticlassTask(classes).select_key_frame(probabilities, [2]) == 1
    assert MulticlassTask(classes).select_key_frame(probabilities, [0]) == 0
    assert OrdinalTask(classes).select_key_frame(probabilities, [1]) == 1
