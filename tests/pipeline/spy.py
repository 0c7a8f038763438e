"""Record the files that each stage opens or stats, and the parameters that it reads.

Each stage runs in a process from the fork server, which has the slow imports and no loaded data.
"""

import json
import multiprocessing
import os
import sys
from importlib import import_module
from types import ModuleType

import safetensors

from fewsight.config.schema import Section
from fewsight.project.study import open_studies
from fewsight.report import page

KEY_PREFIX_BY_CLASS = {
    "ProjectParams": "",
    "FitParams": "",
    "SearchParams": "search.",
    "ComputeParams": "compute.",
    "StudyParams": "studies.eyes.",
}
accessed_paths = set()
accessed_keys = set()


def wrap_path_access(function):
    def call_and_record(path, *args, **kwargs):
        accessed_paths.add(str(path))
        return function(path, *args, **kwargs)

    return call_and_record


def get_and_record_attribute(self, name):
    prefix = KEY_PREFIX_BY_CLASS.get(type(self).__name__)
    if prefix is not None and name in type(self).model_fields:
        accessed_keys.add(prefix + name)
    elif prefix is not None and name in ("model_dump", "model_copy"):
        accessed_keys.update(prefix + field for field in type(self).model_fields)
    return object.__getattribute__(self, name)


def trace_stage(project, stage_name):
    """Run a stage, and return the sorted paths and parameter keys that it accessed."""
    output_path = project.with_name(f"{stage_name}.json")
    process = multiprocessing.Process(target=_run_stage, args=(project, stage_name, output_path))
    process.start()
    process.join()
    assert process.exitcode == 0
    return json.loads(output_path.read_text())


def _run_stage(project, stage_name, output_path):
    os.chdir(project)
    page.FORMATS = ("svg",)
    stage = import_module(f"fewsight.project.stages.{stage_name}")
    (study,) = open_studies()
    safe_open = safetensors.safe_open  # which opens files without an audit event
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and vars(module).get("safe_open") is safe_open:
            module.safe_open = wrap_path_access(safe_open)
    os.stat = wrap_path_access(os.stat)
    sys.addaudithook(
        lambda event, arguments: event == "open" and accessed_paths.add(str(arguments[0]))
    )
    Section.__getattribute__ = get_and_record_attribute
    stage.run_stage(study)
    accesses = [
        sorted(accessed_paths),
        sorted(accessed_keys - {"studies", "search", "compute", "recipe"}),
    ]
    output_path.write_text(json.dumps(accesses))
