"""What the columns of images, labels and splits are usually called: in tables, in Parquet and in Python's mappings."""

import re
from collections.abc import Iterable, Sequence

IMAGE_NAMES = ("image", "img", "pixel_values", "pixels", "jpg", "png", "path")
LABEL_NAMES = ("label", "labels", "target", "class", "cls")
OF_TABLES = {
    "path": "path filepath imagepath imgpath relativepath filename file imagefile imagename image img imageid id name",
    "label": "label labels class classname category target synset predictionstring classid labelid species breed",
    "split": "split subset partition set istrain istraining isval isvalid isvalidation istest",
}
GROUP_WORDS = (
    "patient|pat|pt|subject|subj|participant|person|individual|animal|donor|lesion|case|study|exam|series|scan|slide"
    "|specimen|biopsy|video|sequence|scene|session|site|hospital|center|centre|clinic|camera|group"
)
GROUP = re.compile(rf"({GROUP_WORDS})(id|no|nr|num|number|name|code|uid|instanceuid)?|pid")


def likely_groups(header: Sequence[str]) -> list[str]:
    """The headings that look like those of patients, sites or the like."""
    return [heading for heading in header if GROUP.fullmatch(_plain(heading))]


def only_one(names: Iterable[str], usual: tuple[str, ...]) -> str | None:
    """The name that is the most usual of all; or else the only one that is usual."""
    found = {str(name).lower(): name for name in names if str(name).lower() in usual}
    return found.get(usual[0]) or (next(iter(found.values())) if len(found) == 1 else None)


def usual_position(role: str, header: Sequence[str]) -> int | None:
    """Of the most usual heading for a role in OF_TABLES."""
    words = list(map(_plain, header))
    return next((words.index(word) for word in OF_TABLES[role].split() if word in words), None)


def position_of(wanted: str, header: Sequence[str]) -> int | None:
    """Of a heading, or of a number from 1."""
    if wanted in header:
        return header.index(wanted)
    if wanted.isdecimal() and int(wanted) > 0:
        return int(wanted) - 1
    return next((position for position, cell in enumerate(header) if _plain(cell) == _plain(wanted)), None)


def spelt_as(heading: str, known: Sequence[str]) -> str:
    """The one of `known` that differs from it at most in case and punctuation; or else itself."""
    return heading if heading in known else next((each for each in known if _plain(each) == _plain(heading)), heading)


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())
