"""Time and peak memory of each command on 1,000 and 10,000 synthetic B-scans of Kermany's size."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.projects import generate_scans, profile_command


def profile_commands(image_count):
    with tempfile.TemporaryDirectory() as temporary_directory:
        options = generate_scans(Path(temporary_directory, "images"), range(image_count))
        return {
            "check": profile_command(temporary_directory, "fewsight", "check", *options),
            "init": profile_command(temporary_directory, "fewsight", "init", "eyes", *options),
            "repro": profile_command(Path(temporary_directory, "eyes"), "dvc", "repro"),
            "repro_again": profile_command(Path(temporary_directory, "eyes"), "dvc", "repro"),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[1000, 10_000])
    print(
        json.dumps(
            {
                image_count: profile_commands(image_count)
                for image_count in parser.parse_args().images
            }
        )
    )


if __name__ == "__main__":
    main()
