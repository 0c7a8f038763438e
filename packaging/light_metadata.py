"""Build hook: a light distribution takes its version bounds from the full one."""

import re
import runpy
import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class LightMetadata(MetadataHookInterface):
    """Fills in a light distribution's dependencies and Python version."""

    def update(self, metadata: dict[str, Any]) -> None:
        root = Path(self.root).parents[1]
        project = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))["project"]
        # The package is not installed while it builds, so the module is run from its path.
        names = runpy.run_path(str(root / "src/fewsight/dependencies.py"))["LIGHT_INSTALL_PACKAGES"]
        requirements = [
            line for line in project["dependencies"] if re.split(r"[^\w-]", line)[0] in names
        ]
        metadata["dependencies"] = [*requirements, self.config["runtime"]]
        metadata["requires-python"] = project["requires-python"]
