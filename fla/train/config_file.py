"""Finds a run's config file."""

from pathlib import Path

# An installed package holds a copy of the checkout's configs/.
_SHIPPED = (Path(__file__).parent / "configs", Path(__file__).parents[2] / "configs")


def shipped_configs() -> dict[str, Path]:
    folder = next(filter(Path.is_dir, _SHIPPED), _SHIPPED[0])
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_config(name: str | Path) -> Path:
    """A file, or else the shipped config of that name."""
    path, shipped = Path(name).expanduser(), shipped_configs()
    if path.is_file():
        return path
    if str(name) not in shipped:
        raise FileNotFoundError(f"no config file at {name}; the shipped configs are {', '.join(shipped)}")
    return shipped[str(name)]
