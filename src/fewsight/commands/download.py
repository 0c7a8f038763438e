"""`fewsight download NAME [DIR]`: install a public dataset, and print its `init` command."""

import logging
import re
import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import replace
from pathlib import Path

from fewsight.data.downloads.sets import (
    DOWNLOADABLE_DATASETS,
    OCTA500,
    PATIENT_PATTERN,
    Attribution,
)
from fewsight.errors import FewsightError

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fewsight download`."""
    parser.add_argument(
        "name", type=str.lower, choices=[*DOWNLOADABLE_DATASETS, "octa500"], help="the dataset"
    )
    parser.add_argument(
        "directory",
        type=Path,
        nargs="?",
        metavar="DIR",
        help="a new directory (default: the dataset's name)",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--url", help="a mirror of the dataset's zip file")
    source.add_argument(
        "--archive",
        type=Path,
        help="a zip file that you downloaded; for octa500, the unpacked directory",
    )
    parser.add_argument(
        "--checksum",
        type=_parse_checksum,
        help="md5:HEX or sha256:HEX, to override the expected checksum",
    )
    octa500 = parser.add_argument_group("octa500")
    octa500.add_argument("--scans", type=int, help="B-scans to take from each volume (default: 5)")
    octa500.add_argument(
        "--share",
        type=float,
        help="the central fraction of a volume that those B-scans span (default: 0.2)",
    )


def run_command(arguments: Namespace) -> None:
    """Install the dataset, and print the `fewsight init` command for it to standard output."""
    directory = (arguments.directory or Path(arguments.name)).expanduser()
    install = _install_octa500 if arguments.name == "octa500" else _install_public_dataset
    options = [option.format(directory.absolute()) for option in install(arguments, directory)]
    logger.info("To start a study on it:")
    print(shlex.join(["fewsight", "init", f"{arguments.name}-study", *options]))


def _install_public_dataset(arguments: Namespace, directory: Path) -> list[str]:
    """Install the dataset, and return its `init` options with "{}" for `directory`."""
    from fewsight.data.downloads.install import install_dataset

    if arguments.scans is not None or arguments.share is not None:
        raise FewsightError("--scans and --share apply to octa500 only.")
    dataset = DOWNLOADABLE_DATASETS[arguments.name]
    dataset = replace(
        dataset, url=arguments.url or dataset.url, checksum=arguments.checksum or dataset.checksum
    )
    _log_attribution(dataset.attribution)
    file_count = install_dataset(dataset, directory, arguments.archive)
    logger.info(f"Wrote {file_count:,} files to {directory}. {dataset.note}")
    return list(dataset.init_options)


def _install_octa500(arguments: Namespace, directory: Path) -> list[str]:
    """Convert OCTA-500, and return its `init` options with "{}" for `directory`."""
    from fewsight.data import octa500

    if not arguments.archive or arguments.checksum:
        raise FewsightError(
            f"OCTA-500 needs a login: get it from {OCTA500.homepage_url}, unpack its zips into one "
            "directory, and pass that directory with --archive, without --url or --checksum."
        )
    _log_attribution(OCTA500)
    options = {"scan_count": arguments.scans, "central_fraction": arguments.share}
    options = {key: value for key, value in options.items() if value is not None}
    volume_counts = octa500.convert_octa500(arguments.archive, directory, **options)
    counts = ", ".join(f"{disease} {count}" for disease, count in sorted(volume_counts.items()))
    logger.info("Wrote B-scans to %s. Volumes: %s.", directory, counts)
    image_directory = str(directory.absolute() / "images")
    source = ["--source-images", image_directory, "--source-patient-pattern", PATIENT_PATTERN]
    logger.info("To meta-train on it, add to another study's init: %s", shlex.join(source))
    return ["--images", "{}/images", "--patient-pattern", PATIENT_PATTERN]


def _log_attribution(attribution: Attribution) -> None:
    logger.info("%s: %s", attribution.title, attribution.homepage_url)
    logger.info("Licence: %s\nCite: %s", attribution.licence, attribution.citation)


def _parse_checksum(text: str) -> str:
    if not re.fullmatch(r"md5:[0-9a-f]{32}|sha256:[0-9a-f]{64}", text.lower()):
        raise ArgumentTypeError("write md5: and 32 hex digits, or sha256: and 64")
    return text.lower()
