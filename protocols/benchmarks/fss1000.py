"""PASCAL to FSS-1000."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from protocols.benchmark import ExpectedCounts, Part, Rules, number_classes
from protocols.benchmarks.pascal import FromPascal
from protocols.data.downloads import copy_tasks, names_in_zip
from protocols.data.layout import by_stem, image_files, paired, read_names, roots
from protocols.data.preparation import PrepareTask
from protocols.data.splits import BinarySplit, Split
from registry import BENCHMARKS, UserError
from registry.labels import resize_labels

# The folder names of the 240 test classes, misspellings and all.
NAMES = (
    "abe's_flyingfish", "accordion", "american_alligator", "american_chamelon", "andean_condor", "anise", "apple_icon",
    "arch_bridge", "arrow", "astronaut", "australian_terrier", "bamboo_dragonfly", "bamboo_slip", "banana_boat",
    "barber_shaver", "bat", "bath_ball", "beet_root", "bell_pepper", "big_ben", "black_bear", "bloodhound",
    "boxing_gloves", "breast_pump", "broom", "bucket", "bulb", "burj_al", "bus", "bustard", "cabbage_butterfly",
    "cablestayed_bridge", "cantilever_bridge", "canton_tower", "captain_america_shield", "carriage",
    "cathedrale_paris", "cd", "chalk_brush", "chandelier", "charge_battery", "chess_king", "chess_knight",
    "chess_queen", "chicken", "chicken_leg", "chiffon_cake", "chinese_knot", "church", "cicada", "clam",
    "clearwing_flyingfish", "cloud", "coffee_mug", "coin", "combination_lock", "condor", "cricket", "crt_screen",
    "cuckoo", "curlew", "dart_target", "delta_wing", "diver", "doormat", "doublebus", "doughnut", "downy_pitch",
    "drilling_platform", "dwarf_beans", "eagle", "earphone1", "earphone2", "echidna", "egg", "electronic_stove",
    "english_foxhound", "f1_racing", "fan", "feather_clothes", "fennel_bulb", "ferrari911", "fish", "fish_eagle",
    "flamingo", "fly", "flying_frog", "flying_geckos", "flying_snakes", "flying_squirrel", "fox", "french_fries",
    "ganeva_chair", "glider_flyingfish", "goblet", "golden_plover", "goldfinch", "groenendael", "guitar", "gym_ball",
    "haddock", "hair_razor", "hang_glider", "harmonica", "hawk", "helicopter", "hotel_slipper", "hover_board",
    "iguana", "indri", "ipad", "iphone", "iron_man", "jet_aircraft", "kart", "key", "knife", "kunai", "lapwing",
    "leaf_egg", "leaf_fan", "leafhopper", "leather_shoes", "leggings", "lemur_catta", "letter_opener",
    "little_blue_heron", "lotus", "magpie_bird", "manatee", "marimba", "may_bug", "meatloaf", "microscope",
    "minicooper", "missile", "mite_predator", "mitten", "moist_proof_pad", "monkey", "moon", "motorbike",
    "net_surface_shoes", "nintendo_3ds", "nintendo_gba", "nintendo_sp", "nintendo_switch", "nintendo_wiiu", "ocarina",
    "oiltank_car", "onion", "oriole", "osprey", "oyster", "paper_plane", "parthenon", "pencil_sharpener1",
    "peregine_falcon", "pheasant", "phonograph", "photocopier", "pidan", "pizza", "plastic_bag", "poached_egg",
    "polo_shirt", "porcupine", "potato_chips", "pspgo", "pteropus", "pumpkin_pie", "pyramid", "pyramid_cube",
    "pyraminx", "quail", "quail_egg", "rally_car", "reel", "reflex_camera", "rice_cooker", "rocking_chair",
    "rubber_eraser", "rubick_cube", "rugby_ball", "ruler", "samarra_mosque", "santa_sledge", "screw", "seagull",
    "sealion", "shower_curtain", "shumai", "siamang", "sled", "snow_leopard", "snowman", "snowplow", "soap",
    "soymilk_machine", "speedboat", "spiderman", "spinach", "stealth_aircraft", "steering_wheel", "stingray",
    "stone_lion", "stonechat", "stork", "strawberry", "sulphur_butterfly", "sushi", "swan", "sydney_opera_house",
    "taj_mahal", "tiltrotor", "toaster", "tower_pisa", "transport_helicopter", "tredmill", "truss_bridge", "tunnel",
    "twin_tower", "vacuum_cup", "villa_savoye", "vinyl", "wagtail", "wandering_albatross", "warehouse_tray",
    "warplane", "wasp", "water_buffalo", "water_heater", "wheelchair", "whippet", "white_wolf", "wig", "windmill",
    "window_screen", "wooden_boat", "wooden_spoon",
)  # fmt: skip
FOLDERS = ("fss1000", "fss-1000", "fss_1000", "fewshot_data")
MISSIZED = frozenset({
    "crt_screen/6", "peregine_falcon/8", "rocking_chair/9", "rubber_eraser/8", "ruler/10", "screw/8", "shower_curtain/3"
})  # fmt: skip
"""Masks that ship at another size than their images. The papers resize both, which hides the mismatch."""


class FssRules(Rules):
    """FSS-1000's rules.

    Attributes:
        class_list: A file with a class folder's name on each line, to test those in place of the 240.
    """

    class_list: Path | None = None


@dataclass(frozen=True)
class FssSplit(BinarySplit):
    """A split that resizes the `MISSIZED` masks to their images."""

    def labels(self, name: str) -> np.ndarray:
        labels = super().labels(name)
        return resize_labels(labels, *self.image(name).shape[:2]) if name in MISSIZED else labels


@BENCHMARKS.register("pascal2fss1000")
class Fss1000(FromPascal):
    """Cross-domain: trained on all of PASCAL, tested on the 240 test classes of FSS-1000."""

    title = "PASCAL to FSS-1000"
    classes = number_classes(NAMES)
    rules: FssRules = FssRules(min_area=1, score_size=400)
    known = ExpectedCounts(test=2400)
    episodes = 2400
    prepared_as = "fss1000"

    def with_rules(self, rules: Rules) -> Self:
        changed = super().with_rules(rules)
        if file := changed.rules.class_list:
            if not file.is_file() or not (names := sorted(read_names(file))):
                raise UserError(f"protocol.class_list={file} is missing or empty. Give a file of class names.")
            changed.classes = number_classes(names)
            changed.known = self.known if tuple(names) == NAMES else ExpectedCounts()
        return changed

    def prepare_tasks(self, raw: Path, *, skip: bool) -> list[PrepareTask]:
        folders = [folder for root in roots(raw, *FOLDERS) for folder in sorted(root.glob("[!.]*/"))]
        classes = [folder for folder in folders if any(folder.glob("[0-9]*.[jJ][pP][gG]"))]
        expected = "a folder for each class"
        return copy_tasks(raw, classes, lambda file: not classes and {"1.jpg", "1.png"} <= names_in_zip(file), expected)

    def split(self, data: Path, part: Part) -> Split:
        folders, names = roots(data, *FOLDERS), self.classes.values()
        root = next((folder for folder in folders if any((folder / name).is_dir() for name in names)), None)
        if root is None:
            raise UserError(
                f"No FSS-1000 test class in {data}: expected folders such as FSS-1000/{self.classes[1]}. The data set "
                "is at https://github.com/HKUSTCV/FSS-1000. For other classes, use --set protocol.class_list=FILE."
            )
        files, class_of = {}, {}
        for label, name in self.classes.items():
            if (root / name).is_dir():  # a few folders also hold a .jpeg copy of an image
                images, masks = (by_stem(image_files(root / name, suffixes=[suffix])) for suffix in (".jpg", ".png"))
                for number, pair in paired(images, masks, skip=self.rules.unpaired == "skip").items():
                    files[f"{name}/{number}"], class_of[f"{name}/{number}"] = pair, label
        return FssSplit("fss1000", root, files, self.classes, {}, class_of)
