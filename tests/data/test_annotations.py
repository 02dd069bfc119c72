"""Labels as annotation tools write them, in protocols and as supports."""

import base64
import csv
import io
import json

import numpy as np
import pytest
import shapely
from PIL import Image, ImageDraw
from pyogrio import raw
from rasterio import Affine, warp
from rasterio.transform import xy

from protocols.data.annotations.class_files import read_classes
from protocols.data.annotations.survey import ShapeOptions
from protocols.episodes.protocol import Protocol
from protocols.inference.supports import Support, support_masks
from registry import UserError
from tests.layouts import SHAPE, lines, photo, save, square
from tests.tools import PLACE, write_tiff

HEIGHT, WIDTH = SHAPE
WALL, WINDOW = [[3, 2], [52, 2], [52, 51], [3, 51]], [[10, 10], [19, 10], [19, 19], [10, 19]]
FACADE = [("window", WINDOW), ("wall", WALL)]


def dump(file, content):
    return lines(file, [json.dumps(content)])


def labelme(file, shapes, **more):
    shapes = [s if isinstance(s, dict) else {"label": s[0], "points": s[1], "shape_type": "polygon"} for s in shapes]
    return dump(file, {"shapes": shapes, "imageHeight": HEIGHT, "imageWidth": WIDTH} | more)


def region(points, name="polygon", **attributes):
    xs, ys = zip(*points, strict=True)
    return {"shape_attributes": {"name": name, "all_points_x": xs, "all_points_y": ys}, "region_attributes": attributes}


def via(file, *regions):
    return dump(file, {"a.png7": {"filename": "a.png", "size": 7, "regions": regions}})


def via_csv(file):
    with file.open("w", newline="") as stream:
        table = csv.writer(stream)
        table.writerow(["filename", "file_size", "region_shape_attributes", "region_attributes"])
        table.writerows(["a.png", 7, *map(json.dumps, region(points, kind=name).values())] for name, points in FACADE)
        table.writerow(["unlabelled.png", 9, "{}", "{}"])
    return file


def yolo(file, shapes):
    rows = [f"{label} " + " ".join(f"{x / WIDTH:.6f} {y / HEIGHT:.6f}" for x, y in points) for label, points in shapes]
    return lines(file, rows)


def feature(*rings, kind="Polygon", **properties):
    coordinates = [[*ring, ring[0]] for ring in rings] if kind == "Polygon" else rings[0]
    return {"type": "Feature", "properties": properties, "geometry": {"type": kind, "coordinates": coordinates}}


def geojson(file, *features, **more):
    return dump(file, {"type": "FeatureCollection", "features": features} | more)


def indexed(root, text):
    return Protocol(str(lines(root / "mine.yaml", [text])), root, {}).test


def counts(root, annotations, more=""):
    index = indexed(root, f"test: {{images: images, annotations: {annotations}}}\n{more}")
    return {name: {index.split.classes[c]: area for c, area in areas.items()} for name, areas in index.areas.items()}


@pytest.fixture
def root(tmp_path):
    photo(tmp_path / "images/a.png", square(1))
    photo(tmp_path / "images/unlabelled.png", square(2))
    return tmp_path


def yolo_folder(root):
    lines(root / "data.yaml", ["names: [unused, wall, window]"])
    lines(root / "labels/README.txt", ["3 classes"])
    return yolo(root / "labels/a.txt", [(2, WINDOW), (1, WALL)])


WRITERS = {
    "LabelMe": lambda root: labelme(root / "labels/a.JSON", FACADE, imagePath="..\\old name.png"),
    "LabelMe by imagePath": lambda root: labelme(root / "labels/1.json", FACADE, imagePath="C:\\x\\a.PNG"),
    "YOLO": yolo_folder,
    "VIA": lambda root: via(root / "via.json", *(region(points, kind=name) for name, points in FACADE)),
    "VIA 1": lambda root: dump(
        root / "via.json", {"a": {"filename": "a.png", "regions": {n: region(p, kind=n) for n, p in FACADE}}}
    ),
    "VIA project": lambda root: dump(
        root / "via.json",
        {
            "_via_settings": {},
            "_via_img_metadata": {"a": {"filename": "a.png", "regions": [region(p, c={n: True}) for n, p in FACADE]}},
        },
    ),
    "VIA CSV": lambda root: via_csv(root / "via.csv"),
    "QuPath": lambda root: geojson(
        root / "labels/a.geojson", *(feature(p, objectType="annotation", classification={"name": n}) for n, p in FACADE)
    ),
    "COCO": lambda root: dump(
        root / "coco.json",
        {
            "images": [{"id": 0, "file_name": "a.png", "height": HEIGHT, "width": WIDTH}],
            "categories": [{"id": name, "name": name} for name, _ in FACADE],
            "annotations": [{"image_id": 0, "category_id": n, "segmentation": [p]} for n, p in FACADE],
        },
    ),
}


@pytest.mark.parametrize("form", WRITERS)
def test_every_format_gives_the_same_pixels_in_a_protocol_and_as_a_support(form, root):
    file = WRITERS[form](root)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    path = "labels" if file.parent.name == "labels" else file.name
    assert counts(root, path) == {"a.png": {"wall": 2500, "window": 100}}
    assert counts(root, path, "classes: [window]") == {"a.png": {"window": 100}}
    supports = [Support(root / "images/a.png", file)]
    for label in ("wall", "window+wall", "any"):
        assert np.array_equal(*support_masks(supports, [SHAPE], label).masks, square(1))
    for label in ("door", "wall+door"):
        with pytest.raises(UserError, match="--label window; --label wall; --label any"):
            list(support_masks(supports, [SHAPE], label))


def test_shapes_and_masks_are_supports_together(root):
    image, shapes = root / "images/a.png", labelme(root / "a.json", FACADE)
    supports = [Support(image, shapes), Support(image, save(root / "mask.png", square(2) + square(1, 9)))]
    assert [mask.sum() for mask in support_masks(supports, [SHAPE] * 2, "window+3").masks] == [100, 81]


def test_labelmes_other_shapes_are_as_pillow_draws_them(root):
    Image.fromarray(np.eye(5, dtype=np.uint8)).save(patch := io.BytesIO(), "PNG")
    shapes = {
        "rectangle": ([[30, 40], [11, 11]], lambda draw: draw.rectangle([11, 11, 30, 40], 1)),
        "circle": ([[30, 30], [42, 46]], lambda draw: draw.ellipse([10, 10, 50, 50], 1)),
        "linestrip": ([[5, 9], [60, 9], [60, 55]], lambda draw: draw.line([5, 9, 60, 9, 60, 55], 1, 10)),
        "mask": ([[7, 3], [11, 7]], lambda draw: draw.line([7, 3, 11, 7], 1)),
    }
    for kind, (points, paint) in shapes.items():
        mask = base64.b64encode(patch.getvalue()).decode()
        file = labelme(root / "a.json", [{"label": "a", "shape_type": kind, "points": points, "mask": mask}])
        paint(ImageDraw.Draw(expected := Image.new("L", (WIDTH, HEIGHT))))
        (drawn,) = support_masks([Support(root / "images/a.png", file)], [SHAPE], None).masks
        assert (drawn != expected).sum() <= np.sum(expected) * {"circle": 0.07, "linestrip": 0.1}.get(kind, 0), kind


def test_labelmes_background_cuts_holes_and_its_ignore_is_ignored(root):
    corner = [[3, 2], [6, 2], [6, 5], [3, 5]]
    labelme(root / "images/a.json", [("wall", WALL), ("_background_", WALL), *FACADE, ("__ignore__", corner)])
    labelme(root / "images/unlabelled.json", [("wall", WALL), ("_background_", WINDOW)])
    assert counts(root, "images") == {"a.png": {"wall": 2484, "window": 100}, "unlabelled.png": {"wall": 2400}}
    assert indexed(root, "test: {images: images, annotations: images}").others["a.png"] == [1700, 16]


def test_vias_attributes_and_shapes(root):
    box = {"shape_attributes": {"name": "rect", "x": 60, "y": 0, "width": 5, "height": 4}, "region_attributes": {}}
    via(root / "via.json", region(WALL), box)
    assert counts(root, "via.json") == {"a.png": {"foreground": 2520}}
    assert counts(root, "via.json", "classes: [roof]") == {"a.png": {"roof": 2520}}
    via(root / "via.json", region(WALL, kind="wall", state="old"), region(WINDOW, "polyline", kind="pane"), box)
    with pytest.raises(UserError, match=r"class_key: kind  # pane, wall\n.*class_key: state.*\n.*class_key: none"):
        counts(root, "via.json")
    with pytest.raises(UserError, match=r"region 2, a 'pane' in a\.png, is a line.*lines: fill"):
        counts(root, "via.json", "class_key: kind")
    assert counts(root, "via.json", "class_key: kind\nlines: fill") == {"a.png": {"pane": 100, "wall": 2500}}
    assert counts(root, "via.json", "class_key: kind\nlines: 1") == {"a.png": {"pane": 28, "wall": 2500}}
    assert counts(root, "via.json", "class_key: none\nlines: 1") == {"a.png": {"foreground": 2520}}
    supports, options = [Support(root / "images/a.png", root / "via.json")], ShapeOptions("kind", "fill")
    assert np.bincount(support_masks(supports, [SHAPE], "pane", options).masks[0].ravel())[[1, 255]].tolist() == [
        100,
        20,
    ]


def test_yolos_ids_are_named_by_the_user_or_the_class_file(root):
    yolo(root / "labels/a.txt", [(1, WINDOW), (0, WALL)])
    assert counts(root, "labels") == {"a.png": {"class 0": 2500, "class 1": 100}}
    assert counts(root, "labels", "classes: [x, y]") == {"a.png": {"x": 2500, "y": 100}}
    for names in (["b", "c"], ["c", "b"]):
        lines(root / "labels/classes.txt", names)
        assert counts(root, "labels", "classes: [b, c]") == {"a.png": dict(zip(names, (2500, 100), strict=True))}
    assert counts(root, "labels", "classes: {1: pane}") == {"a.png": {"pane": 100}}


@pytest.mark.parametrize(
    "paths",
    [
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images",
        "path: /content/set\ntrain: [train]\nval: D:\\set\\valid\\images",
        "path: .\ntrain: train.txt\nval: valid/images",
    ],
)
def test_a_data_yaml_gives_the_classes_and_the_splits(paths, tmp_path):
    for split in ("train", "valid"):
        photo(tmp_path / f"{split}/images/{split}.jpg", square(1))
        yolo(tmp_path / f"{split}/labels/{split}.txt", [(1, WINDOW), (0, WALL)])
    lines(tmp_path / "train.txt", ["data/train/images/train.jpg"])
    file = lines(tmp_path / "data.yaml", [paths, "names:", "  0: no", "  1: '007'"])
    own = Protocol(str(file), tmp_path, {})
    assert (own.benchmark.classes, [*own.train.areas]) == ({1: "no", 2: "007"}, ["train/images/train.jpg"])
    assert own.test.areas == {"valid/images/valid.jpg": {1: 2500, 2: 100}}
    assert len(indexed(tmp_path, "annotations: data.yaml\ntest_share: 1").areas) == 2
    assert len(indexed(tmp_path, "annotations: data.yaml\nsource: isaid\nsame_as: {'*': none}").areas) == 2


def ground(left, top, right, bottom, crs=PLACE["crs"]):
    """A clockwise ring around those pixel edges of the first tile."""
    xs, ys = xy(PLACE["transform"], [top, top, bottom, bottom], [left, right, right, left], offset="ul")
    return list(zip(*warp.transform(PLACE["crs"], crs, xs, ys), strict=True))


@pytest.fixture
def map_tiles(tmp_path):
    (tmp_path / "images").mkdir()
    for number in range(3):
        pixels = np.random.RandomState(number).randint(0, 2000, (3, *SHAPE)).astype(np.uint16)
        transform = Affine(0.5, 0, 400_000 + WIDTH * number / 2, 0, -0.5, 5_000_000)
        write_tiff(tmp_path / f"images/RGB_img{number}.tif", pixels, transform=transform)
    return tmp_path


@pytest.mark.parametrize("form", ["degrees", "metres", "Mercator", "shapefile"])
def test_one_vector_file_finds_its_tiles_by_place_and_keeps_holes(form, map_tiles):
    crs = {"degrees": "EPSG:4326", "metres": PLACE["crs"]}.get(form, "EPSG:3857")
    yard = feature(ground(50, 10, 90, 40, crs), ground(55, 15, 60, 20, crs)[::-1], id=1, Class="forêt")
    if form == "shapefile":
        file, outlines = map_tiles / "all.shp", shapely.to_wkb([shapely.geometry.shape(yard["geometry"])])
        names = [np.array(["forêt"], object)]
        raw.write(file, outlines, names, ["Class"], geometry_type="Polygon", crs=crs, encoding="cp1252")
    else:
        named = {"crs": {"properties": {"name": "urn:ogc:def:crs:EPSG::3857"}}} if form == "Mercator" else {}
        file = geojson(map_tiles / "all.geojson", yard, yard | {"geometry": None}, **named)
    assert counts(map_tiles, file.name) == {"RGB_img0.tif": {"forêt": 575}, "RGB_img1.tif": {"forêt": 600}}
    (mask,) = support_masks([Support(map_tiles / "images/RGB_img1.tif", file)], [SHAPE], None).masks
    assert (mask.sum(), mask[10:40, :20].all()) == (600, True)
    if form == "shapefile":
        (table := map_tiles / "all.dbf").write_bytes(table.read_bytes().replace(b"for\xeat", b"field"))
        assert counts(map_tiles, file.name)["RGB_img1.tif"] == {"field": 600}


def test_a_vector_file_for_each_tile(map_tiles):
    road = feature(ground(70, 30, 140, 31)[:2], kind="LineString", code=7)
    geojson(map_tiles / "labels/roads_img0.geojson")
    geojson(map_tiles / "labels/roads_img1.geojson", road)
    keys = "class_key: code\nclasses: {7: road}\nlines: 4"
    assert counts(map_tiles, "labels", keys) == {"RGB_img1.tif": {"road": 4 * WIDTH}}
    geojson(map_tiles / "labels/roads_img2.geojson", feature(ground(0, 0, 9, 9), code=7))
    with pytest.raises(UserError, match=r"No feature of .*roads_img2\.geojson lies on .*RGB_img2\.tif"):
        counts(map_tiles, "labels", keys)


LINKED = {"properties": {"name": "some/file.wkt"}}
FAULTS = {
    r"a\.json is not a whole LabelMe file": lambda at: lines(at / "a.json", ['{"shapes": [']),
    "shape 1, a 'x' in a.png, .*fewer than three": lambda at: labelme(at / "a.json", [("x", WALL[:2])]),
    "type 'cuboid'": lambda at: labelme(at / "a.json", [{"label": "x", "points": WALL, "shape_type": "cuboid"}]),
    "is 9×60, but its image is 70×60": lambda at: labelme(at / "a.json", FACADE, imageWidth=9),
    r"b\.json has no one image": lambda at: labelme(at / "b.json", FACADE),
    "line 2, a 'class 0' in a.png, is a box": lambda at: lines(at / "a.txt", ["", "0 0.5 0.5 0.1 0.1"]),
    "do not run from 0 to 1": lambda at: lines(at / "a.txt", ["0 1.0 1 30 1 30 30"]),
    r"a\.txt has the class 1, which .*classes\.txt lacks": lambda at: (
        lines(at / "classes.txt", ["x"]),
        yolo(at / "a.txt", [(1, WALL)]),
    ),
    "has map coordinates, but .* has no place": lambda at: geojson(
        at / "a.geojson", feature(ground(0, 0, 9, 9, "EPSG:4326"))
    ),
    "with an EPSG code": lambda at: geojson(at / "a.geojson", feature(WALL), crs=LINKED),
    r"has no \.dbf": lambda at: lines(at / "a.shp", []),
    r"Name the file, such as .*via\.json": lambda at: via(at / "via.json", region(WALL)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named(message, root):
    FAULTS[message](root / "labels")
    with pytest.raises(UserError, match=message):
        counts(root, "labels")


def test_a_turned_photo(root):
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (HEIGHT, WIDTH)).save(root / "images/a.png", exif=exif)
    yolo(root / "labels/a.txt", [(0, WALL)])
    assert counts(root, "labels") == {"a.png": {"class 0": 2500}}
    via(root / "via.json", region(WALL))
    with pytest.raises(UserError, match="exif: apply"):
        counts(root, "via.json")
    assert counts(root, "via.json", "exif: ignore") == {"a.png": {"foreground": 2500}}


def test_class_files(root):
    roboflow = lines(root / "_classes.csv", ["Pixel Value, Class", "0, background,", '1, "wall, old"', ",,"])
    cvat = lines(root / "labelmap.txt", ["# label:color_rgb:parts:actions", "background:0,0,0::", "a:b:128,0,0::"])
    assert read_classes(roboflow) == {"0": "background", "1": "wall, old"}
    assert read_classes(cvat) == {"0,0,0": "background", "128,0,0": "a:b"}
    labelme(root / "images/a.json", FACADE)
    lines(root / "labels.txt", ["__ignore__", "_background_", "window", "unused", "wall"])
    index = indexed(root, "test: {images: images, annotations: images}\nclasses: labels.txt")
    assert index.split.classes == {1: "window", 2: "wall"}
