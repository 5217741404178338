"""Finding a checkpoint's and a backbone's files, on disk or on the Hugging Face hub."""

import re
from dataclasses import dataclass
from pathlib import Path

from groot_thor_ros.core.errors import InputError
from groot_thor_ros.core.server import is_server
from groot_thor_ros.core.versions import Version

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/(?P<subfolder>\w[\w./-]*))?")


@dataclass(frozen=True)
class Source:
    """A folder with a checkpoint's metadata. From the hub, the weights come only when asked for."""

    folder: Path
    repo: str | None = None
    revision: str | None = None
    prefix: str = ""

    def fetch_weights(self) -> None:
        if self.repo:
            _download(self.repo, [f"{self.prefix}model*.safetensors"], self.revision)


def locate(source: str | Path) -> Source:
    """A folder, or a hub id such as `nvidia/GR00T-N1.7-3B`, which a subfolder may follow."""
    if is_server(source):
        raise InputError(f"{source} is a server's address, and this needs the checkpoint itself")
    folder = Path(source).expanduser()
    if folder.is_dir():
        return Source(folder)
    hub_id = _HUB_ID.fullmatch(str(source).rstrip("/"))
    if folder.exists():
        raise InputError(f"{folder} is a file: give the checkpoint's folder")
    if not hub_id or Path(folder.parts[0]).is_dir():
        raise InputError(f"there is no checkpoint folder {folder}")
    prefix = f"{hub_id['subfolder']}/" if hub_id["subfolder"] else ""
    names = [
        "config",
        "model.safetensors.index",
        "processor_config",
        "statistics",
        "embodiment_id",
        "processor/*",
    ]
    snapshot = _download(hub_id["repo"], [f"{prefix}{name}.json" for name in names])
    return Source(snapshot / prefix, hub_id["repo"], snapshot.name, prefix)


def locate_backbone(name: str | Path, release: Version, beside: Path | None = None) -> Path:
    """The folder with the backbone's config and tokenizer. Its weights are never fetched."""
    folder = (beside or Path()) / Path(name).expanduser()
    if folder.is_dir():
        return folder
    advice = f"Give `backbone` (--backbone): a folder with its {', '.join(release.backbone_files)}"
    if release.backbone_source:
        raise InputError(
            f"there is no backbone folder {name}. GR00T {release.name}'s {release.backbone_source}. {advice}"
        )
    hub_id = _HUB_ID.fullmatch(str(name))
    if not hub_id or hub_id["subfolder"]:
        raise InputError(f"there is no backbone folder {name}. {advice}")
    try:
        return _download(str(name), list(release.backbone_files))
    except InputError as error:
        raise InputError(f"the backbone {error}. {advice}") from None


def _download(repo: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError

    try:
        return Path(snapshot_download(repo, allow_patterns=patterns, revision=revision))
    except GatedRepoError:
        raise InputError(f"{repo} is gated: accept its terms on the hub, then run `hf auth login`") from None
    except Exception as error:  # The hub's client raises its own errors, and its HTTP library's.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f"{repo} is not a folder here, and the hub did not give it: {reason}") from None
