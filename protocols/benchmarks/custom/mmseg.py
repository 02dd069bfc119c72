"""Reads a benchmark's files and classes from an mmsegmentation data set config."""

from pathlib import Path
from typing import Any

from protocols.benchmark import Part
from protocols.benchmarks.custom.mask_meaning import VOID, Meaning, declared_meaning
from protocols.data.layout import locate, plain_name
from protocols.data.splits import Pairs, unpaired
from registry import IGNORE, UserError
from registry.extras import mmseg_config, require

LOADERS = {"train": "train_dataloader", "test": "val_dataloader"}


class MmsegData:
    """The data sets of a config's `train_dataloader` and `val_dataloader`. Their pipelines are not used.

    Args:
        file: The config file.
        roots: The folders in which a relative `data_root` is looked up.
    """

    def __init__(self, file: Path, roots: list[Path]) -> None:
        self.roots, self.config = roots, mmseg_config(file)

    @property
    def meaning(self) -> Meaning:
        """The meaning of each mask value, after `reduce_zero_label` and a `label_map`."""
        dataset = self._build_dataset("test", lazy=True)
        names = dataset.metainfo["classes"]
        remap = dataset.label_map or {label: label for label in range(len(names))}
        shift = int(dataset.reduce_zero_label)
        entries = [(names[new] if new < len(names) else "ignore", old + shift) for old, new in remap.items()]
        ignored = {dataset.ignore_index, IGNORE, *range(shift)} - {value for _, value in entries}
        ordered = sorted(entries, key=lambda entry: names.index(entry[0]) if entry[0] in names else len(names))
        declared = declared_meaning({str(value): name for name, value in ordered})
        return declared | dict.fromkeys(sorted(ignored), VOID)

    def files(self, part: Part, *, skip: bool) -> tuple[Path, Pairs]:
        """Returns the split's image folder and its image–mask pairs. `skip` drops pairs that lack a file."""
        dataset = self._build_dataset(part, lazy=False)
        folder = Path(dataset.data_prefix["img_path"])
        entries = [dataset.get_data_info(index) for index in range(len(dataset))]
        if not entries or "seg_map_path" not in entries[0]:
            raise UserError(f"{LOADERS[part]} has no labelled images in {folder}. Check data_root and data_prefix.")
        pairs = [(Path(entry["img_path"]), Path(entry["seg_map_path"])) for entry in entries]
        unpaired([f"{file} is missing" for pair in pairs for file in pair if not file.is_file()], skip=skip)
        complete = [pair for pair in pairs if all(map(Path.is_file, pair))]
        return folder, {plain_name(str(pair[0].relative_to(folder).with_suffix(""))): pair for pair in complete}

    def _build_dataset(self, part: Part, *, lazy: bool) -> Any:
        require("mmseg.datasets", "mmseg")
        try:
            settings = self.config[LOADERS[part]]["dataset"]
            while "dataset" in settings:  # RepeatDataset and its like
                settings = settings["dataset"]
            root = str(settings.get("data_root") or "")
            overrides = {"pipeline": [], "lazy_init": lazy, "data_root": str(locate(self.roots, root) or root)}
            return require("mmseg.registry", "mmseg").DATASETS.build({**settings, **overrides})
        except Exception as error:  # a config can name any class, and so raise anything
            raise UserError(
                f"mmsegmentation cannot build {LOADERS[part]}.dataset ({type(error).__name__}: {error}). Correct it."
            ) from None
