"""Measure how often the heat map peaks on the lesion, in synthetic B-scans with one lesion."""

import argparse
import json

import numpy as np
from PIL import Image
from scipy.ndimage import distance_transform_edt

from fewsight import Predictor
from fewsight.data.phantoms import draw_oct

FIRST_SEED = 1_000_000  # far from any training image's
MAX_NEAR_DISTANCE = 7  # pixels: half a token


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model of the synthetic oct study")
    parser.add_argument("--images", type=int, default=60, help="images per disease")
    arguments = parser.parse_args()
    predictor = Predictor(arguments.model)
    distances = {}
    for label in ("CNV", "DME", "DRUSEN"):
        for seed in range(FIRST_SEED, FIRST_SEED + arguments.images):
            scan, lesion = draw_oct(label, seed, focal=True)
            heatmap = Image.fromarray(predictor.predict(scan)[0].heatmap)
            peak = np.argmax(heatmap.resize(scan.shape[::-1], Image.Resampling.BICUBIC))
            distances.setdefault(label, []).append(distance_transform_edt(~lesion).flat[peak])
    distances["all"] = np.concatenate(list(distances.values()))
    proportions = {
        label: {
            "on": np.mean(np.equal(values, 0)),
            "near": np.mean(np.less_equal(values, MAX_NEAR_DISTANCE)),
        }
        for label, values in distances.items()
    }
    print(json.dumps({"synthetic": True} | proportions))


if __name__ == "__main__":
    main()
