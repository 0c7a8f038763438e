import gc
import multiprocessing
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from fewsight.cli import GC_THRESHOLDS  # also disables telemetry before any library loads
from fewsight.files import compute_file_digest

gc.set_threshold(*GC_THRESHOLDS)
multiprocessing.set_forkserver_preload(["tests.preloaded"])
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

MAX_REUSED_SESSIONS = 4
# Longest first, so that no worker starts a long file when the others are about to finish.
LONG_TEST_FILES = (
    "tests/pipeline/test_task_contract.py",
    "tests/pipeline/test_end_to_end.py",
    "tests/api/test_fit.py",
    "tests/training/test_contract.py",
    "tests/lifecycle/",
    "tests/labelling/",
    "tests/adapters/",
    "tests/pipeline/",
    "tests/api/",
    "tests/training/",
    "tests/ingestion/",
    "tests/report/",
    "tests/serving/",
    "tests/commands/",
)
# PDF and PNG take most of a report's time. These tests read neither, so they render only SVG.
SVG_ONLY_TESTS = (
    "tests/api/test_fit.py",
    "tests/commands/test_evaluate.py",
    "tests/commands/test_ungradable_cases.py",
    "tests/evaluation/",
    "tests/ingestion/",
    "tests/labelling/",
    "tests/lifecycle/",
    "tests/pipeline/",
    "tests/report/test_browser.py",
    "tests/report/test_content.py",
    "tests/training/",
)


def pytest_collection_modifyitems(items):
    def get_rank(item):
        matches = [item.nodeid.startswith(prefix) for prefix in LONG_TEST_FILES]
        return [*matches, True].index(True)

    items.sort(key=get_rank)
    gc.freeze()  # later collections skip the imported libraries' objects


def pytest_unconfigure():
    gc.unfreeze()  # otherwise, Triton's bindings are reported as leaks at exit


@pytest.fixture(scope="module", autouse=True)
def limit_figure_formats(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.node.nodeid.startswith(SVG_ONLY_TESTS):
            patch.setattr("fewsight.report.page.FORMATS", ("svg",))
        yield


@pytest.fixture
def all_figure_formats(monkeypatch):
    """Render PDF and PNG figures in one of `SVG_ONLY_TESTS`."""
    from fewsight.report.charts.canvas import FORMATS

    monkeypatch.setattr("fewsight.report.page.FORMATS", FORMATS)


@pytest.fixture(scope="module")
def reuse_sessions():
    """Give predictors of a byte-identical model one ONNX Runtime session, which is slow to open."""
    from fewsight.inference.session import open_session

    sessions = {}

    def get_or_open_session(model_path, *arguments, **options):
        key = (compute_file_digest(model_path), *arguments, *options.items())
        session = sessions.pop(key, None) or open_session(model_path, *arguments, **options)
        sessions[key] = session
        if len(sessions) > MAX_REUSED_SESSIONS:
            del sessions[next(iter(sessions))]  # the least recently used
        return session

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fewsight.inference.predictor.open_session", get_or_open_session)
        yield


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("FEWSIGHT_TEST_DATA")
    if not directory:
        pytest.skip("FEWSIGHT_TEST_DATA does not name a directory of real images")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def backbone_weights():
    """Return the path of the default backbone's weights, which are downloaded on first use."""
    from fewsight.config.recipes import TokensParams
    from fewsight.features.weights import resolve_weights_file

    return resolve_weights_file(f"timm/{TokensParams().trunk}", None, "tokens.weights")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    # The headless shell is Chromium without the user interface, and takes less CPU time.
    if not (chromium := shutil.which("chromium-headless-shell") or shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=60_000)
    disabled_features = ["background-networking", "component-update", "gpu", "sync", "quic"]
    with sync_playwright() as playwright:
        arguments = [f"--disable-{feature}" for feature in disabled_features]
        yield playwright.chromium.launch(executable_path=chromium, args=arguments)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()
