"""A sweep: several captures of one server, each at another batch or context."""

from collections.abc import Sequence
from pathlib import Path

from nsyspipe.trace.manifest import FILE_NAME, Manifest, read_manifest
from nsyspipe.trace.sources import reading


def sweep_points(paths: Sequence[Path]) -> list[tuple[Path, Manifest]]:
    """The captures that the paths are or hold, the smallest first. Empty unless they make a sweep.

    The nodes of one recording are captures too, but have the same sizes.
    """
    points, nested = [], False
    for path in paths:
        with reading(path):
            if not path.is_dir():
                return []
            inner = [] if (path / FILE_NAME).exists() else sorted(path.glob(f"*/{FILE_NAME}"))
            nested |= bool(inner)
            for folder in [each.parent for each in inner] or [path]:
                manifest = read_manifest(folder)
                if not (manifest and manifest.batch):
                    return []
                points.append((folder, manifest))
    sizes = {(manifest.batch, manifest.context) for _, manifest in points}
    if len(sizes) < len(points) or (len(points) == 1 and not nested):
        return []
    return sorted(points, key=lambda point: (point[1].context or 0, point[1].batch))
