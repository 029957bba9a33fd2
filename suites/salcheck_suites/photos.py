"""The photos of objects that are installed with scikit-image."""

from pathlib import Path
from typing import Any

from PIL import Image

PHOTOS = (
    "astronaut.png",
    "camera.png",
    "chelsea.png",
    "coffee.png",
    "motorcycle_left.png",
    "rocket.jpg",
)


def dataset() -> dict[str, Any]:
    """Six photos without labels, so each is explained for the class that the model predicts."""
    from skimage.data import data_dir

    pictures = []
    for name in PHOTOS:
        with Path(data_dir, name).open("rb") as file:
            pictures.append(Image.open(file).convert("RGB"))
    return {"inputs": pictures, "names": list(PHOTOS)}
