"""Selection of a case's usable frames, and the rule that makes a case ungradable.

Invalid frames, as `imaging.quality` defines them, and out-of-distribution (OOD) frames are
excluded. Two rules keep that from causing errors of its own:

- Severe disease can be OOD. An excluded frame that may show retina, and that the model predicts
  positive, gives no diagnosis, but if the other frames' result understates it, the case is
  ungradable.
- Every frame from another scanner can be OOD. If most frames are, only the outliers within this
  case are excluded, and the result is flagged as OOD.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from fewsight.imaging.quality import BLANK_DEFECT, TRUNCATED_DEFECT, ImageQuality, find_off_modality
from fewsight.inference.frames import FrameOrigin
from fewsight.inference.metadata import ModelMetadata

UNGRADABLE = "ungradable"
OUT_OF_DISTRIBUTION = "out of distribution"
OFF_MODALITY = {"bscan": "not a B-scan", "fundus": "not a photograph"}
MIN_USABLE_FRACTION = 0.5  # of a case's frames, not counting localisers
# With a Spectralis model, Optovue and very noisy B-scans score up to 1.3, and photographs from 1.6.
SHIFTED_OOD_FACTOR = 1.5
MAX_LOCALISER_PAGES = 2  # in one multi-frame file


@dataclass(frozen=True, kw_only=True)
class FrameAssessment:
    """The quality checks and the model's outputs for one frame."""

    name: str
    unfamiliarity: float
    positive_classes: tuple[str, ...] = ()  # predicted for this frame
    quality: ImageQuality = field(default_factory=ImageQuality)
    origin: FrameOrigin = field(default_factory=FrameOrigin)

    @property
    def is_ood(self) -> bool:
        """Whether the OOD score is above 1 or NaN."""
        return not self.unfamiliarity <= 1

    @property
    def is_outer_page(self) -> bool:
        """Whether it is the first or last frame of a multi-frame file."""
        count = self.origin.frame_count
        return count > 1 and self.origin.index in (0, count - 1)

    @property
    def stratum(self) -> Hashable:
        """A key that is equal for frames that `select_frames` tells apart only by OOD score."""
        is_single = self.origin.frame_count == 1
        return self.quality, is_single, self.origin if self.is_outer_page else None


@dataclass(frozen=True, kw_only=True)
class Exclusion:
    """An excluded frame and the cause of its exclusion."""

    name: str
    origin: FrameOrigin
    cause: str
    suspected_classes: tuple[str, ...] = ()  # predicted positive in a frame that may show retina

    @property
    def reason(self) -> str:
        """The cause, followed by any classes that the frame may show."""
        if self.suspected_classes:
            return f"{self.cause}, possible {' and '.join(self.suspected_classes)}"
        return self.cause


@dataclass(frozen=True, kw_only=True)
class FrameSelection:
    """The usable and excluded frames of one case, volume or single image."""

    usable: list[int]  # frame indices
    exclusions: dict[int, Exclusion]  # by frame index, in order
    expected_count: int  # frames that should have shown retina: all but the localisers
    is_shifted: bool  # whether OOD frames are used because most of the case is OOD

    def find_understated_frames(
        self, positive_classes: Sequence[str], metadata: ModelMetadata
    ) -> list[int]:
        """Return the excluded frames whose predictions `positive_classes` understates."""
        task = metadata.task_definition
        reported = [metadata.classes.index(name) for name in positive_classes]
        return [
            index
            for index, exclusion in self.exclusions.items()
            if any(
                task.is_understated(reported, metadata.classes.index(name))
                for name in exclusion.suspected_classes
            )
        ]

    def find_ungradable_reason(
        self, positive_classes: Sequence[str], metadata: ModelMetadata
    ) -> str | None:
        """Return why the usable frames' result, with `positive_classes`, is withheld; else None."""
        if not self.usable and len(self.exclusions) == 1:
            return self.exclusions[0].reason
        if len(self.usable) < MIN_USABLE_FRACTION * max(self.expected_count, 1):
            frame_count = len(self.usable) + len(self.exclusions)
            return f"{len(self.usable)} of {frame_count} frames usable"
        if self.find_understated_frames(positive_classes, metadata):
            return "excluded frames may show disease"
        return None


def select_frames(frames: Sequence[FrameAssessment], metadata: ModelMetadata) -> FrameSelection:
    """Split the frames of one case, volume or single image into usable and excluded ones."""
    causes = {
        index: defect
        for index, frame in enumerate(frames)
        if (defect := frame.quality.defect)
        and (metadata.reading.screened or defect == BLANK_DEFECT)
    }
    may_show_retina = {index for index, cause in causes.items() if cause == TRUNCATED_DEFECT}

    intact = {index: frame for index, frame in enumerate(frames) if index not in causes}
    off_modality = _find_off_modality_frames(intact, metadata)
    causes |= off_modality
    localisers = _confirm_localisers(intact, off_modality)
    may_show_retina |= off_modality.keys() - localisers

    valid = {index: frame for index, frame in intact.items() if index not in causes}
    limit = _compute_ood_limit(list(valid.values()))
    outliers = [index for index, frame in valid.items() if not frame.unfamiliarity <= limit]
    causes |= dict.fromkeys(outliers, OUT_OF_DISTRIBUTION)
    may_show_retina.update(outliers)

    exclusions = {
        index: Exclusion(
            name=frames[index].name,
            origin=frames[index].origin,
            cause=cause,
            suspected_classes=frames[index].positive_classes if index in may_show_retina else (),
        )
        for index, cause in sorted(causes.items())
    }
    usable = [index for index in valid if index not in causes]
    return FrameSelection(
        usable=usable,
        exclusions=exclusions,
        expected_count=len(frames) - len(localisers),
        is_shifted=any(frames[index].is_ood for index in usable),
    )


def format_exclusions(exclusions: Sequence[Exclusion], name_files: bool = True) -> str:
    """Return text such as "v.tif frames 2 to 4 (blank); ir.png (not a B-scan)"."""
    numbers: dict[tuple[str, str], list[int]] = {}
    for exclusion in exclusions:
        if exclusion.origin.frame_count > 1:
            key = (exclusion.origin.file, exclusion.reason)
            numbers.setdefault(key, []).append(exclusion.origin.index + 1)
        else:
            numbers.setdefault((exclusion.name, exclusion.reason), [])
    parts = []
    for (file, reason), frame_numbers in numbers.items():
        words = [file] if name_files or not frame_numbers else []
        if frame_numbers:
            words.append(format_frame_numbers(frame_numbers))
        parts.append(f"{' '.join(words)} ({reason})")
    return "; ".join(parts)


def format_frame_numbers(numbers: Sequence[int]) -> str:
    """Return text such as "frames 3 to 5, 8" for ascending `numbers`."""
    spans = []
    for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        consecutive = [number for _, number in pairs]
        spans.append(
            str(consecutive[0])
            if len(consecutive) == 1
            else f"{consecutive[0]} to {consecutive[-1]}"
        )
    noun = "frames" if len(numbers) > 1 else "frame"
    return f"{noun} {', '.join(spans)}"


def _find_off_modality_frames(
    frames: dict[int, FrameAssessment], metadata: ModelMetadata
) -> dict[int, str]:
    """Return a cause for each frame that looks off-modality and meets a second criterion.

    The second criterion is being OOD or, if other frames have the expected modality, being a file's
    first or last page. If the training images were filtered too, a separate file also meets it.
    """
    views = [frame.quality.view for frame in frames.values()]
    if metadata.image_kind in OFF_MODALITY:
        modality: str = metadata.image_kind
    elif views.count("bscan") > len(views) / 2:
        modality = "bscan"
    else:
        return {}
    indices = list(frames)
    sizes = [frame.quality.size for frame in frames.values()]
    candidates = [indices[position] for position in find_off_modality(views, sizes, modality)]
    has_matching_frames = len(candidates) < len(frames)
    is_filtered = metadata.reading.screened and metadata.image_kind == modality
    counts_by_file = Counter(frames[index].origin.file for index in candidates)

    def is_off_modality(frame: FrameAssessment) -> bool:
        is_localiser_page = (
            frame.is_outer_page and counts_by_file[frame.origin.file] <= MAX_LOCALISER_PAGES
        )
        is_separate_file = is_filtered and frame.origin.frame_count == 1
        return frame.is_ood or (has_matching_frames and (is_localiser_page or is_separate_file))

    return {index: OFF_MODALITY[modality] for index in candidates if is_off_modality(frames[index])}


def _confirm_localisers(
    frames: dict[int, FrameAssessment], off_modality: dict[int, str]
) -> set[int]:
    """Return the off-modality frames that cannot be scans obscured by disease.

    An opaque vitreous gives several such frames, with the size of the case's other scans.
    """
    scan_sizes = {
        frame.quality.size for index, frame in frames.items() if index not in off_modality
    }
    size_counts = Counter(frames[index].quality.size for index in off_modality)

    def is_localiser(frame: FrameAssessment) -> bool:
        size = frame.quality.size
        is_distinct = size not in scan_sizes or size_counts[size] == 1
        return frame.is_outer_page or (frame.is_ood and is_distinct)

    return {index for index in off_modality if is_localiser(frames[index])}


def _compute_ood_limit(frames: Sequence[FrameAssessment]) -> float:
    """Return the highest usable OOD score: 1, unless too few frames are within it."""
    if sum(not frame.is_ood for frame in frames) >= MIN_USABLE_FRACTION * len(frames):
        return 1.0
    scores = [frame.unfamiliarity for frame in frames if frame.unfamiliarity >= 0]  # not NaN
    return SHIFTED_OOD_FACTOR * max(1.0, min(scores, default=1.0))
