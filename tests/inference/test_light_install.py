import csv
import io
import json
import subprocess
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image

from fewsight.dependencies import LIGHT_INSTALL_PACKAGES

ROOT = Path(__file__).parents[2]
# Runs the commands with every package hidden except those of the light install.
LIGHT_INSTALL_SCRIPT = """
import json, sys
from importlib.metadata import packages_distributions
allowed, commands = json.loads(sys.argv[1])
for module, owners in packages_distributions().items():
    if not {owner.lower().replace("_", "-") for owner in owners} & set(allowed):
        sys.modules.setdefault(module, None)
import fewsight.serving.app, fewsight.web.server, fewsight.imaging.dicom
import fewsight.evaluation.site_calibration
from fewsight.cli import main
print(json.dumps([main(command) for command in commands]), file=sys.stderr)
"""


def list_light_packages():
    light_names = set(LIGHT_INSTALL_PACKAGES)
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pending = [name for line in requirements if (name := Requirement(line).name) in light_names]
    resolved = set()
    while pending:
        if (name := canonicalize_name(pending.pop())) not in resolved:
            resolved.add(name)
            dependencies = map(Requirement, distribution(name).requires or [])
            pending += [
                dependency.name
                for dependency in dependencies
                if not dependency.marker or dependency.marker.evaluate({"extra": ""})
            ]
    return [*resolved, "fewsight", "onnxruntime", "onnxruntime-gpu"]


@pytest.mark.slow
def test_light_packages_suffice_and_predict_agrees_with_evaluate(toy_model_path, tmp_path):
    for index in range(8):
        label = ["top", "bottom"][index % 2]
        (tmp_path / "scans" / label).mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(index).integers(0, 256, (8, 8), dtype=np.uint8)
        Image.fromarray(noise).resize((224, 224)).save(tmp_path / "scans" / label / f"{index}.png")
    commands = [
        ["predict", str(toy_model_path), "scans", "--heatmaps", "maps"],
        [
            "evaluate",
            str(toy_model_path),
            "--images",
            "scans",
            "--one-per-patient",
            "--output",
            "out",
        ],
        ["predict", "models:/eyes@champion", "scans"],
    ]
    command = [
        sys.executable,
        "-c",
        LIGHT_INSTALL_SCRIPT,
        json.dumps([list_light_packages(), commands]),
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.stderr.splitlines()[-1] == json.dumps([0, 0, 1]), result.stderr
    assert "needs the full install" in result.stderr

    def parse_probabilities(text):
        return {
            Path(row["path"]).name: float(row["p_top"]) for row in csv.DictReader(io.StringIO(text))
        }

    evaluated = parse_probabilities((tmp_path / "out/predictions.csv").read_text())
    assert len(evaluated) == 8
    assert parse_probabilities(result.stdout) == pytest.approx(evaluated, abs=1e-6)
