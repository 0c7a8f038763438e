"""`fewsight predict MODEL PATH...`: classify images, and write a CSV."""

import io
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from fewsight.commands._options import PATIENT_PATTERN_HELP, allow_regex_values

if TYPE_CHECKING:
    from fewsight.inference.predictor import Predictor


def add_model_arguments(parser: ArgumentParser) -> None:
    """Add MODEL and --device."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a model.onnx file, or an MLflow URI such as models:/eyes@champion",
    )
    add_device_argument(parser)


def add_device_argument(parser: ArgumentParser) -> None:
    """Add --device."""
    parser.add_argument(
        "--device",
        choices=["auto", "cpu", "cuda", "cuda-graphs"],
        default="auto",
        help="auto uses CUDA if available; cuda requires it, and verifies it against the CPU; "
        "cuda-graphs (experimental) also replays captured CUDA graphs",
    )


def add_patient_arguments(parser: ArgumentParser) -> None:
    """Add the options that assign input files to patients."""
    allow_regex_values(parser)
    add = parser.add_argument_group("for a model that predicts per eye or per patient").add_argument
    add("--patient-pattern", metavar="REGEX", help=PATIENT_PATTERN_HELP)
    add("--patient-folders", action="store_true", help="each file's directory is one patient")


def load_predictor(arguments: Namespace) -> Predictor:
    """Load the model for bulk inference, with the options of `add_patient_arguments`."""
    from fewsight.inference.predictor import Predictor

    return Predictor(
        arguments.model,
        arguments.device,
        bulk=True,
        patient_pattern=arguments.patient_pattern,
        patient_folders=arguments.patient_folders,
    )


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fewsight predict`."""
    add_model_arguments(parser)
    parser.add_argument(
        "paths", metavar="PATH", nargs="+", type=Path, help="image files and directories"
    )
    add_patient_arguments(parser)
    parser.add_argument(
        "--output",
        metavar="FILE",
        type=Path,
        help="CSV file to write, or to resume if it is unfinished (default: standard output)",
    )
    parser.add_argument(
        "--heatmaps",
        metavar="DIR",
        type=Path,
        help="write each image's heat map overlay to this directory",
    )


def run_command(arguments: Namespace) -> None:
    """Write one CSV row per case to --output, or to standard output."""
    from fewsight.batch.csv_output import write_prediction_csv
    from fewsight.inference.predictor import Predictor

    with redirect_stdout(sys.stderr):  # a registry download may print
        predictor = load_predictor(arguments)
    requires_cuda = arguments.device.startswith("cuda")
    reference_predictor = Predictor(arguments.model, "cpu") if requires_cuda else None
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    output = arguments.output or sys.stdout
    write_prediction_csv(
        predictor, arguments.paths, output, arguments.heatmaps, reference_predictor
    )
