"""A checkpoint's metadata. Reading it needs neither the weights nor the backbone."""

from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from groot_thor_ros.core.embodiment import Embodiment, read_embodiment
from groot_thor_ros.core.errors import InputError, choices
from groot_thor_ros.core.files import Fields
from groot_thor_ros.core.sources import Source, locate

_VERSIONS = {"Gr00tN1d7": "N1.7"}
_OTHER_VERSIONS = {"Gr00tN1d6": "N1.6", "gr00t_n1_5": "N1.5", "gr00t_n1": "N1"}

# NVIDIA's names for tags, where they are not simply the tag in capitals.
_ALIASES = {
    "libero_panda": "libero_sim",
    "real_g1": "real_g1_relative_eef_relative_joints",
    "real_r1_pro_sharpa": "real_r1_pro_sharpa_relative_eef",
    "real_r1_pro_sharpa_human": "real_r1_pro_sharpa_relative_eef_human",
    "real_r1_pro_sharpa_maxinsights": "real_r1_pro_sharpa_relative_eef_maxinsights",
    "real_r1_pro_sharpa_mecka": "real_r1_pro_sharpa_relative_eef_mecka",
    "unitree_g1": "unitree_g1_full_body_with_waist_height_nav_cmd",
    "xdof": "xdof_relative_eef_relative_joint",
    "xdof_subtask": "xdof_relative_eef_relative_joint_subtask",
}

# The weights that NVIDIA's code selects for a tag that embodiment_id.json leaves out.
_DEFAULT_INDICES = {
    "simpler_env_google": 0,
    "simpler_env_widowx": 1,
    "libero_sim": 2,
    "new_embodiment": 10,
    "robocasa_*": 10,
    "unitree_g1_sonic": 11,
    "oxe_droid_relative_eef_relative_joint": 24,
    "real_g1_*": 25,
    "unitree_g1_full_body_*": 25,
    "real_r1_pro_sharpa_*": 26,
    "xdof_*": 27,
}


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    version: str
    config: Fields
    processor: Fields
    """`processor_kwargs` of processor_config.json."""
    statistics: Fields
    indices: Fields
    files: tuple[Path, ...]
    """The JSON files read. Side by side in any folder, they open as this checkpoint again."""

    @property
    def folder(self) -> Path:
        return self.source.folder

    @property
    def tags(self) -> list[str]:
        """The embodiments that can run: those with both a modality config and statistics."""
        return [tag for tag in self.processor.section("modality_configs") if tag in self.statistics]

    def embodiment(self, name: str | None = None) -> Embodiment:
        """By a tag's value or name, in any letter case. None will do where there is only one."""
        tag = self._tag(name)
        default = next((index for pattern, index in _DEFAULT_INDICES.items() if fnmatch(tag, pattern)), None)
        index = self.indices.integer(tag, default, least=0)
        if index is None:
            raise InputError(f"{self.indices.where} has no entry for '{tag}'")
        return read_embodiment(tag, index, self.processor, self.statistics)

    def _tag(self, name: str | None) -> str:
        tags = {tag.lower(): tag for tag in self.tags}
        if not tags:
            raise InputError(f"{self.statistics.where} covers none of the checkpoint's embodiments")
        if name is None:
            if len(tags) > 1:
                raise InputError(f"{self.folder} has several embodiments; name one of: {', '.join(self.tags)}")
            return self.tags[0]
        wanted = name.lower()
        if tag := tags.get(wanted) or tags.get(_ALIASES.get(wanted, "")):
            return tag
        if wanted in self.processor.section("modality_configs"):
            raise InputError(f"{self.statistics.where} has no statistics for '{wanted}'")
        raise InputError(f"{self.folder} has no embodiment '{name}'; {choices(wanted, self.tags)}")


def open_checkpoint(source: str | Path) -> Checkpoint:
    """From a checkpoint folder, a hub id or a bundle."""
    found = locate(source)
    folder = found.folder
    if not (folder / "config.json").is_file():
        inside = sorted(str(path.parent) for path in folder.glob("*/config.json"))
        hint = f"; did you mean {' or '.join(inside[-3:])}?" if inside else ""
        raise InputError(f"{folder} is not a checkpoint: it has no config.json{hint}")
    config = Fields.from_json(folder / "config.json")
    model_type = config.text("model_type")
    if model_type not in _VERSIONS:
        kind = f"GR00T {_OTHER_VERSIONS[model_type]}" if model_type in _OTHER_VERSIONS else f"'{model_type}'"
        raise InputError(f"{folder} holds a {kind} model; supported: GR00T {', '.join(_VERSIONS.values())}")

    nested = not (folder / "processor_config.json").exists() and (folder / "processor").is_dir()
    home = folder / "processor" if nested else folder
    processor, statistics, indices = (
        home / f"{name}.json" for name in ("processor_config", "statistics", "embodiment_id")
    )
    return Checkpoint(
        source=found,
        version=_VERSIONS[model_type],
        config=config,
        processor=Fields.from_json(processor).section("processor_kwargs"),
        statistics=Fields.from_json(statistics),
        indices=Fields.from_json(indices) if indices.exists() else Fields({}, str(indices)),
        files=tuple(path for path in (folder / "config.json", processor, statistics, indices) if path.exists()),
    )
