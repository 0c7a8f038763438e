"""`fewsight stage NAME [STUDY ...]`: run one pipeline stage."""

from argparse import ArgumentParser, Namespace
from importlib import import_module
from pkgutil import iter_modules

from fewsight.project import stages


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fewsight stage`."""
    parser.add_argument(
        "stage",
        choices=[stage.name for stage in iter_modules(stages.__path__)],
        help="the stage to run",
    )
    parser.add_argument("studies", nargs="*", metavar="STUDY", help="the studies (default: all)")


def run_command(arguments: Namespace) -> None:
    """Run the stage for each study, after removing the partial files of an interrupted run."""
    from filelock import FileLock

    from fewsight.project.study import open_studies

    for study in open_studies(arguments.studies):
        # A stage can outlive a killed `dvc repro`; the next run waits for it.
        with FileLock(f".cache/{study.name}.lock"):
            for directory in (study.work_directory, study.results_directory):
                for partial_path in directory.rglob("*.partial"):
                    partial_path.unlink()
            import_module(f"fewsight.project.stages.{arguments.stage}").run_stage(study)
