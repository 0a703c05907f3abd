"""What could tell a pair's images apart without a look at what they show."""

from pathlib import Path

from ctxagent.store.images import read_picture


def traits_of(path: Path) -> dict[str, float]:
    """An edited image tends to be smoother than its original, and so smaller on disk."""
    from PIL import ImageFilter, ImageStat  # Late, since text pairs need none of it.

    grey = read_picture(path).convert("L")
    return {
        "file size": path.stat().st_size,
        "pixels": grey.width * grey.height,
        "brightness": ImageStat.Stat(grey).mean[0],
        "sharpness": ImageStat.Stat(grey.filter(ImageFilter.FIND_EDGES)).mean[0],
    }
