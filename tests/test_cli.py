"""The verbosity options of every command."""

import logging

import pytest

from fewsight import FewsightError
from fewsight.cli import COMMANDS, main
from fewsight.commands import upgrade
from fewsight.console import track_progress

logger = logging.getLogger("fewsight.test")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_verbosity_options(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--quiet | --verbose" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("options", "expected_lines", "is_progress_hidden"),
    [
        ([], ["info", "warning: message"], False),
        (["--quiet"], ["warning: message"], True),
        (["--verbose"], ["debug", "info", "warning: message"], False),
    ],
)
def test_verbosity_filters_messages_and_progress_for_one_command(
    options, expected_lines, is_progress_hidden, monkeypatch, capsys
):
    def log_each_level(arguments):
        with track_progress([1], "title") as progress_bar:
            assert progress_bar.disable == is_progress_hidden
        capsys.readouterr()
        logger.debug("debug")
        logger.info("info")
        logger.warning("message")

    monkeypatch.setattr(upgrade, "run_command", log_each_level)
    assert main(["upgrade", *options]) == 0
    assert capsys.readouterr().err.splitlines() == expected_lines
    assert logger.getEffectiveLevel() == logging.INFO


@pytest.mark.parametrize("options", [[], ["--quiet"], ["--verbose"]])
def test_error_is_always_logged_and_has_a_traceback_only_if_verbose(options, monkeypatch, capsys):
    def raise_error(arguments):
        raise FewsightError("100% invalid")

    monkeypatch.setattr(upgrade, "run_command", raise_error)
    assert main(["upgrade", *options]) == 1
    messages = capsys.readouterr().err
    assert messages.endswith("error: 100% invalid\n")
    assert ("Traceback" in messages) == (options == ["--verbose"])
