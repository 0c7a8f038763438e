"""`fewsight check`: run the pipeline's data checks, without a project or training."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fewsight.commands._options import (
    add_data_options,
    add_extra_dataset_options,
    add_modality_option,
    get_image_directories,
    list_sheet_paths,
    parse_data_params,
)

logger = logging.getLogger(__name__)


OUTPUT_NAMES = ("contact_sheet.png", "images.csv", "findings.csv")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fewsight check`."""
    add_data_options(parser)
    add_modality_option(parser)
    add_extra_dataset_options(parser)
    parser.add_argument(
        "--out", type=Path, default=Path("fewsight-check"), metavar="DIR",
        help="directory for the contact sheet and the CSV files (default: %(default)s)",
    )  # fmt: skip


def run_command(arguments: Namespace) -> None:
    """Validate the dataset, and write its contact sheet, image list and data issues."""
    from fewsight.dataset.dataset import SPLIT_NAMES
    from fewsight.dataset.issues import log_data_issues, raise_on_errors
    from fewsight.files import create_temporary_directory, format_csv, write_text
    from fewsight.imaging.discovery import OUTPUT_MARKER
    from fewsight.outputs import check_outputs, write_outputs
    from fewsight.validation.inspection import inspect_dataset
    from fewsight.validation.preparation import format_dataset_summary

    output_directory = arguments.out
    params = parse_data_params(arguments)
    sheet_paths = list_sheet_paths(params)
    check_outputs(output_directory, "check", OUTPUT_NAMES, sheet_paths)
    dataset = inspect_dataset(get_image_directories(arguments), params)
    # This imports PyTorch, which must not load before `inspect_dataset` forks its workers.
    from fewsight.validation.contact_sheet import write_contact_sheet

    if not output_directory.exists():  # these files name patients, and are no input to a later run
        write_text(output_directory / ".gitignore", "*\n")
        write_text(output_directory / OUTPUT_MARKER, "")
    contact_sheet_path = create_temporary_directory() / "contact_sheet.png"
    write_contact_sheet(dataset, 224, contact_sheet_path)
    issue_rows = [
        [issue.level, issue.kind, path, issue.message]
        for issue in dataset.notices
        for path in issue.paths or [""]
    ]
    files = {
        "contact_sheet.png": contact_sheet_path.read_bytes(),
        "images.csv": format_csv(dataset.to_rows(SPLIT_NAMES)).encode(),
        "findings.csv": format_csv([["level", "kind", "file", "message"], *issue_rows]).encode(),
    }
    write_outputs(output_directory, "check", files, input_paths=sheet_paths)
    logger.info(format_dataset_summary(dataset))
    log_data_issues(dataset.notices, max_paths=10)
    logger.info("Wrote these files to %s:", output_directory)
    logger.info("  contact_sheet.png  sample images, cropped as the model will see them")
    logger.info("  images.csv         every image, with its label, patient and split")
    logger.info("  findings.csv       every data issue, with the files that it affects")
    raise_on_errors(dataset.notices)
    logger.info("These images are ready for `fewsight init`, with the same options.")
