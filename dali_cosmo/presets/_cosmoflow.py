"""Makes a spec from the YAML configuration of the CosmoFlow loader."""

import os

from dali_cosmo._errors import SpecError, short_repr, warn
from dali_cosmo._spec.spec import Spec
from dali_cosmo._spec.values import as_list
from dali_cosmo._spec.yaml_file import YamlFile

_DEFAULT_FILE_NAME = "PeterA_2019_05_4parE-rec*.h5"  # a shard's number takes the place of the *


def cosmoflow(yaml_file: str | os.PathLike[str]) -> Spec:
    """Make the spec for a CosmoFlow configuration.

    It has the field `x`, the label `y`, and the splits of `splitIdx`, with no augmentation.
    """
    config = YamlFile(yaml_file, last_key_wins=True)
    folder = _data_folder(config)
    file_name = str(config.content.get("fnameTmpl") or _DEFAULT_FILE_NAME)
    splits = {}
    for split, shards in _shards_by_split(config).items():
        files = [os.path.join(folder, file_name.replace("*", str(shard))) for shard in shards]
        if files:
            splits[split] = {"files": files}
    return Spec(
        splits=splits,
        fields={"x": {"dataset": "3Dmap", "axes": "nxyzc"}},
        labels={"y": {"dataset": "unitPar"}},
    )


def _data_folder(config: YamlFile) -> str:
    """Join `sourceDir.prj` and `subDir`, which must be there but may be empty."""
    root = str(config.require("sourceDir", "prj"))
    if "subDir" in config.content and config.content["subDir"] is None:
        subfolder = ""
    else:
        subfolder = str(config.require("subDir"))
    return os.path.join(root, subfolder.lstrip("/"))


def _shards_by_split(config: YamlFile) -> dict[str, list[int]]:
    """Read the shards' numbers from `splitIdx`, and warn of those that are in two splits."""
    config.require("splitIdx", "train")  # raises if it is missing
    shards_by_split: dict[str, list[int]] = {}
    for split, entry in config.require("splitIdx").items():
        shards = [] if entry is None else as_list(entry)
        if not all(type(shard) is int for shard in shards):
            raise SpecError(
                f"{config.locate(['splitIdx', split])}: splitIdx.{split} is {short_repr(entry)}. "
                "List each file's number."
            )
        for earlier_split, earlier_shards in shards_by_split.items():
            shared = sorted(set(shards) & set(earlier_shards))
            if shared:
                warn(f"{config.path}: the shards {shared} are in both {earlier_split} and {split}.")
        shards_by_split[split] = shards
    return shards_by_split
