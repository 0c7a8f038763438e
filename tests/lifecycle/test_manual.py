"""The commands of docs/lifecycle.md, against a real MLflow server on PostgreSQL."""

import getpass
import io
import json
import os
import re
import shlex
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import pytest
from mlflow import MlflowClient
from PIL import Image

import fewsight
from fewsight.cli import main
from fewsight.tracking.aliases import ConcurrentChangeError, move_champion
from fewsight.tracking.client import read_required_model
from fewsight.tracking.promotion import promote_version
from tests import tiny
from tests.images import create_texture_image
from tests.lifecycle.postgres import run_postgres

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs/lifecycle.md"
CLASSES = ("columns", "plain", "rows")
SIZE = 56


def write_images(directory, first_patient, patients_per_class, is_new_camera=False):
    """Write two synthetic images per patient, of classes that every trained model separates."""
    stripes = np.tile(np.arange(SIZE) // 7 % 2, (SIZE, 1))
    patterns = dict(zip(CLASSES, (stripes, np.full_like(stripes, 0), stripes.T), strict=True))
    for index in range(patients_per_class * len(CLASSES)):
        label = CLASSES[index % len(CLASSES)]
        patient = first_patient + index
        (directory / label).mkdir(parents=True, exist_ok=True)
        for number in (1, 2):
            texture = np.asarray(create_texture_image(2 * patient + number, SIZE).convert("L"))
            pixels = np.dstack([0.6 * texture + 100 * patterns[label]] * 3)
            if is_new_camera:
                pixels *= (1, 0.6, 0.3)
            path = directory / label / f"scan-p{patient}-{number}.png"
            Image.fromarray(pixels.astype(np.uint8)).save(path)


def run_command(*arguments, expected_status=0):
    """Run a fewsight command in this process, or another program, and return its output."""
    if arguments[0] != "fewsight":
        return tiny.run_process(Path.cwd(), *arguments)
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
        status = main(arguments[1:])
    assert status == expected_status, output.getvalue()
    return output.getvalue()


def get_aliases():
    aliases = MlflowClient(os.environ["MLFLOW_TRACKING_URI"]).get_registered_model("eyes").aliases
    return {alias: int(number) for alias, number in aliases.items()}


def is_listening(port, process):
    assert process.poll() is None, "the server exited"
    return tiny.is_server_healthy(port)


@dataclass
class Step:
    """One executed command of the page."""

    command: str
    comment: str
    output: str
    aliases: dict[str, int]
    served_model_id: str | None


class PageRunner:
    """Runs the page's commands with free ports in place of the documented ones."""

    def __init__(self, root, stack, patch):
        self.root = root
        self.stack = stack
        self.patch = patch
        self.ports = {port: tiny.find_free_port() for port in ("5000", "8000", "8001")}
        self.ports["5432"] = stack.enter_context(run_postgres("mlflow"))
        self.is_serving = False
        self.steps = []

    def run_line(self, line):
        command, _, comment = line.partition("    # ")
        text = re.sub("|".join(self.ports), lambda match: str(self.ports[match[0]]), command)
        output = self.run_arguments(shlex.split(text), int(comment == "exits with 1"))
        if self.steps or command == "dvc repro":
            step = Step(command, comment, output, get_aliases(), self.fetch_served_model_id())
            self.steps.append(step)

    def run_arguments(self, arguments, expected_status):
        match arguments:
            case ["export", assignment]:
                self.patch.setenv(*assignment.split("="))
            case ["cd", directory]:
                self.patch.chdir(directory)
                search = {"trials": 2, "folds": 2}
                tiny.set_params(
                    Path(), tokens=tiny.TOKENS_PARAMS, search=search, split={"design": "holdout"}
                )
            case ["mlflow", "server", *_]:
                env = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
                self.start_server(self.stack, [*arguments, "--workers", "1"], "5000", env)
            case ["fewsight", "serve", *_]:
                self.start_server(self.stack, [*arguments, "--poll-seconds", "2"], "8000")
                self.is_serving = True
            case ["fewsight", "label", *_]:
                with ExitStack() as stack:
                    self.start_server(stack, arguments, "8001")
                    self.label_images()
            case ["dvc", "exp", *_]:
                shutil.copytree(Path.cwd(), self.root / "stale clone")
                return run_command(*arguments)
            case _:
                return run_command(*arguments, expected_status=expected_status)
        return ""

    def start_server(self, stack, arguments, port, env=None):
        process = stack.enter_context(tiny.run_in_background(Path.cwd(), *arguments, env=env))
        tiny.wait_until(lambda: is_listening(self.ports[port], process), tiny.TIMEOUT_SECONDS)

    def label_images(self):
        """Give six cases the label that their directory names."""
        address = f"http://127.0.0.1:{self.ports['8001']}"
        for _ in range(6):
            case = httpx.post(f"{address}/next", json={}, timeout=None).json()["case"]
            body = {"case": case, "before": ["", ""], "after": [Path(case).parent.name, ""]}
            httpx.post(f"{address}/annotate", json=body, timeout=None).raise_for_status()

    def fetch_served_model_id(self):
        """Wait until the server has the champion, and return the id in a prediction."""
        if not self.is_serving:
            return None
        address = f"http://127.0.0.1:{self.ports['8000']}"
        version = str(get_aliases()["champion"])
        tiny.wait_until(
            lambda: httpx.get(f"{address}/model", timeout=None).json()["version"] == version
        )
        content = (self.root / "clinic/columns/scan-p100-1.png").read_bytes()
        response = httpx.post(f"{address}/predict?name=a.png", content=content, timeout=None)
        return response.json()["predictions"][0]["model_id"]


@pytest.fixture(scope="module")
def steps(tmp_path_factory, backbone_weights):
    """Run the page, and stay in its project with its MLflow server."""
    root = tmp_path_factory.mktemp("lifecycle")
    write_images(root / "clinic", 100, 12)
    write_images(root / "trusted", 200, 4)
    write_images(root / "new_scans", 300, 5, is_new_camera=True)
    blocks = re.findall(r"```sh\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.chdir(root)
        runner = PageRunner(root, stack, patch)
        for line in "".join(blocks).splitlines():
            runner.run_line(line)
        yield runner.steps


@pytest.fixture
def client(steps):
    return MlflowClient(os.environ["MLFLOW_TRACKING_URI"])


def find_output(steps, command):
    return next(step.output for step in reversed(steps) if step.command.startswith(command))


def test_aliases_are_as_the_comments_state_and_nothing_else_moves_them(steps):
    expected = {}
    for step in steps:
        if match := re.match(r"version (\d) is", step.comment):
            expected |= dict.fromkeys(re.findall(r"@(\w+)", step.comment), int(match[1]))
        assert step.aliases == expected, step.command
    assert expected == {"champion": 2, "candidate": 3}


def test_every_served_and_scored_prediction_names_the_champion(steps, client):
    model_ids = {
        number: client.get_model_version("eyes", str(number)).tags["model_id"]
        for number in (1, 2, 3)
    }
    assert len(set(model_ids.values())) == 3
    served = [step for step in steps if step.served_model_id]
    expected = [model_ids[step.aliases["champion"]] for step in served]
    assert [step.served_model_id for step in served] == expected
    assert set(expected) == {model_ids[2], model_ids[3]}
    assert {row["model_id"] for row in tiny.read_csv_rows("predictions.csv")} == {model_ids[2]}
    log_lines = Path("predictions.jsonl").read_text().splitlines()
    assert [json.loads(line)["model_id"] for line in log_lines] == expected


def test_summary_and_history_give_versions_scores_and_reasons(steps):
    summary = find_output(steps, "dvc repro")
    assert "version   3, as models:/eyes@candidate" in summary
    assert "champion  version 2, unchanged. Balanced accuracy 100.0%" in summary
    assert "test set of version 2, 24 cases of 12 patients" in find_output(
        steps, "fewsight promote"
    )
    history = find_output(steps, "fewsight versions").partition("History")[2]
    assert re.findall(r"(\w+ -> \d)  (.+) by (.+)", history) == [
        (move, action, getpass.getuser())
        for move, action in [
            ("none -> 1", "first version"),
            ("1 -> 2", "promotion"),
            ("2 -> 3", "promotion"),
            ("3 -> 2", "rollback"),
        ]
    ]
    assert "Graders report more false referrals" in history


def test_versions_and_runs_record_their_lineage(client):
    versions = [client.get_model_version("eyes", number) for number in "123"]
    commits = run_command("git", "log", "--format=%H", "--reverse", "-3").split()
    assert [version.tags["git_commit"] for version in versions] == commits
    assert [version.tags.get("dvc_experiment") for version in versions] == [
        None,
        "second-seed",
        None,
    ]
    version = versions[2]
    metrics = tiny.read_json_file("results/eyes/metrics.json")
    assert "columns, plain, rows" in version.description
    assert (version.tags["test_cases"], version.tags["test_patients"]) == ("24", "12")
    assert float(version.tags["test_balanced_accuracy_low"]) == pytest.approx(
        metrics["intervals"]["balanced_accuracy"][0], abs=1e-5
    )
    run = client.get_run(version.run_id)
    assert (run.info.run_name, run.info.user_id) == ("eyes version 3", getpass.getuser())
    sizes = {
        entry.dataset.name: json.loads(entry.dataset.profile)["num_rows"]
        for entry in run.inputs.dataset_inputs
    }
    assert sizes == {"eyes train": 48 + 6, "eyes test": 24}
    trial = client.get_run(version.tags["source_runs"].split(",")[0])
    assert [entry.dataset.name for entry in trial.inputs.dataset_inputs] == ["eyes train"]
    assert "val_balanced_accuracy" in trial.data.metrics


def test_rollback_in_mlflow_survives_repro_here_and_in_a_stale_clone(client):
    for champion, directory in [(1, Path.cwd()), (2, Path("../stale clone"))]:
        client.set_registered_model_alias("eyes", "champion", str(champion))
        before = get_aliases()
        tiny.run_process(directory, "dvc", "repro")
        assert get_aliases() == before


def test_model_of_swapped_labels_is_not_promoted(steps):
    champion = get_aliases()["champion"]
    images = Path("data/eyes/images")
    for old_name, new_name in [("rows", "swap"), ("columns", "rows"), ("swap", "columns")]:
        (images / old_name).rename(images / new_name)
    run_command("dvc", "repro")
    output = run_command("fewsight", "promote", "eyes", expected_status=1)
    assert "worse than the champion" in output
    assert "champion    Balanced accuracy 100.0%" in output
    assert get_aliases()["champion"] == champion != get_aliases()["candidate"]


def test_tracked_fit_with_other_classes_is_not_promoted(steps):
    champion = get_aliases()["champion"]
    data = fewsight.Dataset.read(
        "../trusted", patient_pattern=tiny.PATIENT_PATTERN, drop_label=["plain"]
    )
    fewsight.fit(data, track="eyes", tokens=tiny.TOKENS_PARAMS, search={"trials": 2, "folds": 2})
    assert "The classes differ" in run_command("fewsight", "promote", "eyes", expected_status=1)
    assert get_aliases()["champion"] == champion


def test_one_of_two_concurrent_promotions_succeeds(steps):
    champion = get_aliases()["champion"]
    numbers = sorted({1, 2, 3} - {champion})
    barrier = threading.Barrier(2, timeout=tiny.TIMEOUT_SECONDS)

    def wait_for_other_promotion():
        barrier.wait()

    def promote(number):
        promote_version("eyes", number, wait_for_other_promotion, margin=0, force=True, reason="x")

    assert_one_change_succeeds(promote, numbers)


def test_one_of_many_simultaneous_alias_changes_succeeds(client):
    model = read_required_model("eyes")
    numbers = sorted({1, 2, 3} - {model.champion.number}) * 3
    barrier = threading.Barrier(len(numbers), timeout=tiny.TIMEOUT_SECONDS)

    def change_champion(number):
        barrier.wait()
        move_champion(client, model, model.versions[number], "promote")

    assert_one_change_succeeds(change_champion, numbers)


def assert_one_change_succeeds(change_champion, numbers):
    before = read_required_model("eyes")
    with ThreadPoolExecutor(len(numbers)) as pool:
        futures = [pool.submit(change_champion, number) for number in numbers]
    errors = [future.exception() for future in futures]
    assert [type(error) for error in errors if error] == [ConcurrentChangeError] * len(numbers[1:])
    winner = numbers[errors.index(None)]
    after = read_required_model("eyes")
    *earlier, last = after.history
    assert earlier == before.history
    assert (last.previous, last.version) == (before.champion.number, winner)
    assert last.user and after.champion.number == winner
    assert not [key for key in after.tags if key.startswith("lock.")]
