"""Reads the text in a picture with a PaddleOCR detector and recogniser, and without Paddle.

pip install opencv-python-headless pyyaml huggingface_hub
python paddle_read_text.py page.png PP-OCRv5_mobile_det hf:PaddlePaddle/PP-OCRv5_mobile_rec
"""

import argparse
import sys
from itertools import groupby
from pathlib import Path

import cv2
import numpy as np
import yaml

import opweld

LONGEST_SIDE, LINE_HEIGHT = 1280, 48
MEAN, SPREAD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
IS_TEXT, IS_LINE = 0.3, 0.6  # the least probability for a pixel, and for a region on average


def run(model, picture):
    (output,) = model.run({model.inputs[0].name: picture.transpose(2, 0, 1)[None]}).values()
    return output[0]


def line_corners(detector, picture):
    """For each line of text: its top left, top right and bottom left."""
    size = np.array(picture.shape[1::-1])
    fitted = np.maximum(np.rint(size * min(1, LONGEST_SIDE / size.max()) / 32).astype(int), 1) * 32
    (chances,) = run(detector, (cv2.resize(picture, fitted) / np.float32(255) - MEAN) / SPREAD)
    count, regions = cv2.connectedComponents(np.uint8(chances > IS_TEXT))
    for number in range(1, count):
        ys, xs = np.nonzero(regions == number)
        centre, (width, height), angle = cv2.minAreaRect(np.int32([xs, ys]).T)
        if min(width, height) < 3 or chances[ys, xs].mean() < IS_LINE:
            continue
        grown = 1.5 * width * height / (width + height)  # a detector marks only a line's core
        corners = cv2.boxPoints((centre, (width + grown, height + grown), angle)) * size / fitted
        left, right = np.split(corners[corners[:, 0].argsort()], 2)
        (top_left, bottom_left), top_right = left[left[:, 1].argsort()], right[right[:, 1].argmin()]
        yield np.float32([top_left, top_right, bottom_left])


def read_line(recogniser, characters, picture, corners):
    across, down = np.linalg.norm(corners[1:] - corners[0], axis=1)
    width = max(round(LINE_HEIGHT * across / down), LINE_HEIGHT)
    upright = cv2.getAffineTransform(corners, np.float32([[0, 0], [width, 0], [0, LINE_HEIGHT]]))
    line = cv2.warpAffine(picture, upright, (width, LINE_HEIGHT), borderMode=cv2.BORDER_REPLICATE)
    scores, alphabet = run(recogniser, line / np.float32(127.5) - 1), ["", *characters, " "]
    if scores.shape[-1] not in (len(alphabet) - 1, len(alphabet)):  # some know no space
        sys.exit(f"the recogniser has {scores.shape[-1]} classes, for {len(characters)} characters")
    return "".join(alphabet[best] for best, _ in groupby(scores.argmax(-1))).strip()


def published_characters(recogniser):
    """Those in the inference.yml that comes with a recogniser."""
    path = Path(recogniser)
    if recogniser.startswith("hf:"):
        from huggingface_hub import snapshot_download

        owner, name, *inside = recogniser.removeprefix("hf:").split("/")
        path = Path(snapshot_download(f"{owner}/{name}", allow_patterns="*.yml"), *inside)
    settings = (path if path.is_dir() else path.parent) / "inference.yml"
    if not settings.exists():
        sys.exit(f"{settings} is missing: name the recogniser's dictionary with --characters")
    loaded = yaml.load(settings.read_text("utf-8"), yaml.BaseLoader)  # "1" and "y" stay strings
    return loaded["PostProcess"]["character_dict"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture")
    parser.add_argument("detector", help="a model's folder or file, or hf:owner/repository")
    parser.add_argument("recogniser", help="likewise")
    parser.add_argument("--characters", type=Path, help="a dictionary with one on each line")
    options = parser.parse_args()

    picture = cv2.imread(options.picture)  # blue first, as PaddleOCR's models expect
    if picture is None:
        sys.exit(f"cannot read the picture {options.picture}")
    detector, recogniser = opweld.load(options.detector), opweld.load(options.recogniser)
    if options.characters:
        characters = options.characters.read_text("utf-8-sig").rstrip("\n").split("\n")
    else:
        characters = published_characters(options.recogniser)
    for corners in sorted(line_corners(detector, picture), key=lambda corners: corners[0, 1]):
        print(read_line(recogniser, characters, picture, corners))


if __name__ == "__main__":
    try:
        main()
    except opweld.Error as error:
        sys.exit(str(error))
