"""The entry point of `python -m fewsight`."""

from fewsight.cli import launch

raise SystemExit(launch())
