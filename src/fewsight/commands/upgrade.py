"""`fewsight upgrade`: migrate a project that an earlier release created."""

import logging
from argparse import ArgumentParser, Namespace

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    """Add nothing: the command operates on the project in the working directory."""


def run_command(arguments: Namespace) -> None:
    """Migrate the project, and log each change."""
    from fewsight.project.upgrade import upgrade_project

    changes = upgrade_project()
    for change in changes:
        if change.startswith("warning: "):  # logged as a warning, so that --quiet shows it
            logger.warning(change.removeprefix("warning: "))
        else:
            logger.info(change)
    logger.info("Next: dvc repro" if changes else "This project is up to date.")
