"""FairFace's groups and CFP's poses, split into disjoint subjects.

The public labels are used only to fit and report error rates.
"""

import csv
from collections import defaultdict
from pathlib import Path

import numpy as np

FAIRFACE = {"centroids": (1, 12_000), "calibration": (12_001, 21_000), "test": (21_001, 30_000)}
CFP = {"calibration": (1, 125), "test": (126, 250)}
POSES = ("frontal", "profile")
CHILDREN, TEENAGERS = "children", "teenagers"
# A spreadsheet has turned two of the age bands into dates.
_AGES = {"0-2": CHILDREN, "3-9": CHILDREN, "03-Sep": CHILDREN, "10-19": TEENAGERS}
_AGES["Oct-19"] = TEENAGERS
DUPLICATE_COSINE = 0.6  # FairFace has no identities. Photos this similar count as one subject.


def add_flags(parser):
    parser.add_argument("lfw", type=Path, help="the directory of LFW's people")
    parser.add_argument("fairface", type=Path, help="with train/ and fairface_label_train.csv")
    parser.add_argument("cfp", type=Path, help="with <person>/frontal/ and <person>/profile/")


def read_fairface_groups(directory, part):
    """Return each group's photo paths: adults by origin and sex, teenagers, and children."""
    first, last = FAIRFACE[part]
    groups = defaultdict(list)
    with (directory / "fairface_label_train.csv").open(newline="") as stream:
        for row in csv.DictReader(stream):
            if first <= int(Path(row["file"]).stem) <= last:
                sex = "women" if row["gender"] == "Female" else "men"
                adult = f"{row['race'].removesuffix('_Hispanic')} {sex}"
                groups[_AGES.get(row["age"], adult)].append(directory / row["file"])
    return dict(sorted(groups.items()))


def read_cfp_photos(directory, part, pose):
    """Return each subject's photo paths in `pose`."""
    first, last = CFP[part]
    return [
        sorted((directory / f"{index:03}" / pose).glob("*.jpg")) for index in range(first, last + 1)
    ]


def find_unique_rows(templates):
    """Return the indices of the templates that duplicate no earlier template."""
    is_unique = [
        not (templates[:index] @ row >= DUPLICATE_COSINE).any()
        for index, row in enumerate(templates)
    ]
    return np.flatnonzero(is_unique)
