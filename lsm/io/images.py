"""Image files, as arrays shaped (height, width) or (height, width, 3)."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from lsm.errors import InputError, listing
from lsm.io.files import existing, reading
from lsm.memory import require_memory

IMAGES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".pgm", ".ppm")


def read_image(path: Path) -> NDArray:
    with reading(existing(path), "an image"), Image.open(path) as stored:
        if getattr(stored, "n_frames", 1) > 1 and stored.format != "MPO":
            raise InputError(f"{path} holds several frames. Save one image a file.")
        image = ImageOps.exif_transpose(stored)
        if image.has_transparency_data:
            # What hides behind transparent pixels is arbitrary.
            grey = image.mode in ("L", "LA")
            backdrop = Image.new("RGBA", image.size, "black")
            image = Image.alpha_composite(backdrop, image.convert("RGBA")).convert("L" if grey else "RGB")
        elif image.mode == "1":
            image = image.convert("L")
        elif image.mode not in ("L", "F") and not image.mode.startswith("I"):
            image = image.convert("RGB")
        return np.asarray(image)


def read_images(paths: Sequence[Path]) -> NDArray:
    """Stack images of one size and depth. Among colour images, grey ones become colour."""
    first = read_image(paths[0])
    job = f"Reading {len(paths):,} images like {paths[0]}"
    require_memory(2.0 * len(paths) * first.nbytes, job, "Make them smaller, or give them as an .npy.")
    with ThreadPoolExecutor() as pool:
        images = list(pool.map(read_image, paths))
    for path, image in zip(paths, images, strict=True):
        if image.shape[:2] != first.shape[:2] or image.dtype != first.dtype:
            raise InputError(
                f"{path} is {_describe(image)}, but {paths[0]} is {_describe(first)}. "
                "Bring all images to one size and depth."
            )
    if any(image.ndim == 3 for image in images):
        images = [image if image.ndim == 3 else np.stack([image] * 3, axis=-1) for image in images]
    stacked = np.stack(images)
    is_grey = stacked.ndim == 4 and (stacked == stacked[..., :1]).all()
    return stacked[..., 0] if is_grey else stacked


def match_files(folder: Path, pattern: str) -> tuple[list[Path], list[dict[str, str]], int]:
    """Return the files that fit a pattern such as 'obj{object}.png', their fields, and how many do not."""
    parts = re.split(r"\{(\w+)\}", pattern)
    if len(set(parts[1::2])) != len(parts[1::2]):
        raise InputError(f"--data.pattern {pattern!r} names a field twice. Name each once.")
    expression = re.compile(
        "".join(
            f"(?P<{part}>[^/]+?)" if index % 2 else re.escape(part).replace(r"\*", "[^/]*")
            for index, part in enumerate(parts)
        ),
        re.IGNORECASE,
    )
    names = _file_names(folder)
    matches = [match for name in names if (match := expression.fullmatch(name))]
    if not matches:
        raise InputError(
            f"No file in {folder} fits --data.pattern {pattern!r}. It holds: {listing(names, 3) or 'nothing'}."
        )
    paths = [folder / match.string for match in matches]
    return paths, [match.groupdict() for match in matches], len(names) - len(matches)


def read_folder(folder: Path) -> tuple[NDArray, list[str]]:
    """Return every image in and below a folder, and their paths from it."""
    names = [name for name in _file_names(folder) if Path(name).suffix.lower() in IMAGES]
    if not names:
        raise InputError(f"{folder} is a folder without images ({', '.join(IMAGES)}). Give the data's own file.")
    return read_images([folder / name for name in names]), names


def _file_names(folder: Path) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file())
    return sorted((name for name in names if "/." not in f"/{name}"), key=natural_order)


def natural_order(text: str) -> list[int | str]:
    """A sort key that puts 'obj2' before 'obj10'."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", text))]


def _describe(image: NDArray) -> str:
    return f"{image.shape[1]} x {image.shape[0]} pixels of {image.dtype}"
