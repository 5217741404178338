"""Where the package's data files are: config/, launch/ and msg/."""

from pathlib import Path


def share_folder() -> Path:
    """The checkout itself, or share/groot_thor_ros of the prefix that pip or colcon installed into."""
    package = Path(__file__).resolve().parent
    for folder in (package.parent, *(parent / "share" / package.name for parent in package.parents)):
        if (folder / "package.xml").is_file():
            return folder
    raise FileNotFoundError(f"share/{package.name} is in no folder above {package}: install the package again")
