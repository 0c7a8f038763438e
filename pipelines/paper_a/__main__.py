"""The stages of the pipeline that reruns Yin et al."""

from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fewsight.config.schema import Section, parse_section, suggest_closest_match
from fewsight.errors import FewsightError
from fewsight.files import read_json, write_text
from fewsight.search.cluster import map_on_ray
from pipelines.paper_a.protocol import Profile, run_repeat
from pipelines.running import (
    dispatch_stage,
    format_markdown_table,
    format_mean_and_std,
    read_params,
)

PIPELINE_DIRECTORY = Path(__file__).parent


class Variants(Section):
    """Changes to a profile, each scored on development patients."""

    profile: str
    repeats: list[int]
    all: dict[str, Any]
    each: dict[str, dict[str, Any]]


class Params(Section):
    profile: str
    repeats: list[int]
    executor: Literal["local", "ray"]
    profiles: dict[str, Profile]
    variants: Variants

    def get_profile(self, name):
        if name not in self.profiles:
            raise FewsightError(
                f'No profile "{name}". {suggest_closest_match(name, self.profiles)}'
            )
        return self.profiles[name]


def run_repeats():
    """Run each repeat of the selected profile."""
    params = read_params(Params, PIPELINE_DIRECTORY, "repeats")
    run_one_repeat = partial(
        run_repeat, params.get_profile(params.profile), PIPELINE_DIRECTORY / "results" / "repeats"
    )
    if params.executor == "ray":
        list(map_on_ray(run_one_repeat, params.repeats, "auto"))
    else:
        list(map(run_one_repeat, params.repeats))


def write_table():
    """Write the accuracy table and confusion matrices."""
    params = read_params(Params, PIPELINE_DIRECTORY, "table")
    profile = params.get_profile(params.profile)
    results = [
        read_json(PIPELINE_DIRECTORY / "results" / "repeats" / f"{seed}.json")
        for seed in params.repeats
    ]
    classes = results[0]["classes"]
    rows = []
    matrices = []
    for name in results[0]["rows"]:
        outcomes = [result["rows"][name] for result in results]
        confusions = np.array([outcome["confusion"] for outcome in outcomes])
        phases = zip(*(outcome["epoch_seconds"] for outcome in outcomes), strict=True)
        seconds = ["" if None in phase else f"{np.mean(phase):.2f}" for phase in phases]
        rows.append([name, _format_accuracy(confusions), *seconds])
        counts = [[label, *row] for label, row in zip(classes, confusions.sum(0), strict=True)]
        matrices.append(
            f"## {name}\n\n" + format_markdown_table(["True \\ predicted", *classes], counts)
        )
    text = (
        f"# Yin et al., profile {params.profile}\n\nSource set: {profile.source}. Target: "
        f"{profile.target}. {len(results)} repeats. {profile.caveat}\n\n"
        + format_markdown_table(
            ["Method", "Accuracy, %", "Training epoch, s", "Fine-tuning epoch, s"], rows
        )
    )
    write_text(PIPELINE_DIRECTORY / "results" / "table.md", "\n".join([text, *matrices]))
    print(text)


def run_variants():
    """Run each ablation of MAML++, and write their table."""
    params = read_params(Params, PIPELINE_DIRECTORY, "variants")
    rows = []
    common = _merge_overrides(
        params.get_profile(params.variants.profile).model_dump(), params.variants.all
    )
    for name, changes in params.variants.each.items():
        values = _merge_overrides(common, changes) | {"scored_on": "development"}
        directory = PIPELINE_DIRECTORY / "results" / "variants" / name
        confusions = []
        for seed in params.variants.repeats:
            run_repeat(
                parse_section(Profile, values, f"variants.each.{name}"),
                directory,
                seed,
                maml_plus_plus_only=True,
            )
            confusions.append(read_json(directory / f"{seed}.json")["rows"]["MAML++"]["confusion"])
        rows.append([name, _format_accuracy(np.array(confusions))])
        print(*rows[-1], flush=True)
    write_text(
        PIPELINE_DIRECTORY / "results" / "variants.md",
        format_markdown_table(["Variant", "Accuracy, %"], rows),
    )


def _merge_overrides(values, changes):
    return values | {k: values[k] | v if isinstance(v, dict) else v for k, v in changes.items()}


def _format_accuracy(confusions):
    """Format balanced accuracy, since too few development patients may leave a class short."""
    return format_mean_and_std((confusions.diagonal(axis1=1, axis2=2) / confusions.sum(2)).mean(1))


if __name__ == "__main__":
    dispatch_stage({"repeats": run_repeats, "table": write_table, "variants": run_variants})
