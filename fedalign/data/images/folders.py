"""Class folders, and Tiny ImageNet, whose validation images are labelled by a list instead."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fedalign.data.readers.base import Decoded, Found, Wanted
from fedalign.data.readers.classes import clean_name, label_classes, sorted_names
from fedalign.data.readers.tree import Node, reading
from fedalign.errors import InputError

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
# The last few cannot be decoded. They are listed so that they are reported, not passed over.
IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|p[pgb]m|avif|hei[cf]|jp2|jxl)$", re.IGNORECASE)

Labelled = list[tuple[Node, str]]  # image files with their class names


def class_folders(folder: Node, wanted: Wanted) -> Found | None:
    """The layout train/CLASS/ and test/CLASS/."""
    trains = [split for split in _named(folder, TRAIN_NAMES) if split.folders()]
    if not trains:
        return None
    train = trains[0]
    # An unlabelled test folder is common; the labelled validation folder then stands in for it.
    tests = [split for split in _named(folder, TEST_NAMES) if _has_classes(split, train)]
    if not tests:
        raise InputError(f"{folder} has class folders in {train.name}/, but none in test/ or val/")
    return _found(train, _by_class(tests[0]), wanted)


def tiny_imagenet(folder: Node, wanted: Wanted) -> Found | None:
    """Tiny ImageNet as it is published, or with its validation images sorted into class folders."""
    trains, vals = _named(folder, TRAIN_NAMES), _named(folder, ["val"])
    annotations, wnids = vals[0].file("val_annotations.txt") if vals else None, folder.file("wnids.txt")
    if not annotations and not wnids:
        return None
    if not trains or not vals:
        raise InputError(f"{folder} holds only a part of {wanted.name}: {'val' if trains else 'train'}/ is missing")
    train, val = trains[0], vals[0]
    if wnids:
        missing = [name for name in _text(wnids).split() if name not in train.children]
        if missing:
            raise InputError(f"{train} has no folder for class {missing[0]}, which {wnids.name} lists")
    # Scripts sort the images into val/CLASS/ or val/images/CLASS/, with or without a further images/.
    files = _images(val)
    if annotations:
        test = _annotated(files, annotations)
    elif _has_classes(val, train):
        nested = val.children.get("images")
        test = _by_class(nested if nested and nested.folders() else val)
    else:
        raise InputError(f"{val} has neither val_annotations.txt nor class folders, so its images have no labels")
    test.sort(key=lambda item: item[0].name)  # one order for every layout
    return _found(train, test, replace(wanted, num_classes=None), [file for file in (annotations, wnids) if file])


def described_folders(layout: str, folder: Node, wanted: Wanted) -> Found:
    """Images in folders whose levels are those that `layout`, the value of `data.layout`, lists."""
    levels = [level.lower() for level in re.findall(r"\w+", layout)]
    if "class" not in levels or len(set(levels) & {"client", "split", "class"}) != len(levels):
        raise InputError(
            f'data.layout = "{layout}" should list class, and any of client and split, as in "client/class"'
        )
    places: list[tuple[Node, dict[str, str]]] = [(folder, {"split": "train"})]
    for level in levels:
        for place, _ in places:
            if loose := list(filter(_is_image, place.files())):
                raise InputError(
                    f'{loose[0]} is in no {level} folder, which data.layout = "{layout}" says it should be'
                )
        places = [(inner, names | {level: clean_name(inner.name)}) for one, names in places for inner in one.folders()]
    owners: dict[str | None, dict[str, list[tuple[Node, dict[str, str]]]]] = {}
    for place, names in places:
        splits = owners.setdefault(names.get("client"), {name: [] for name in (*TRAIN_NAMES, *TEST_NAMES)})
        if names["split"].lower() not in splits:
            raise InputError(f'{place}: by data.layout = "{layout}", {names["split"]!r} should be train, test or val')
        splits[names["split"].lower()] += [(file, names) for file in _images(place)]
    # Each client may have its own words for the two splits.
    train, test = (
        [image for splits in owners.values() for image in next(filter(None, map(splits.get, kinds)), [])]
        for kinds in (TRAIN_NAMES, TEST_NAMES)
    )
    if not train:
        raise InputError(f'{folder} holds no training images in folders laid out as data.layout = "{layout}"')

    def read() -> Decoded:
        labelled = [[(file, names["class"]) for file, names in split] for split in (train, test)]
        decoded = _decoded(
            labelled[0], labelled[1], list({name for one in labelled for _, name in one}), folder, wanted
        )
        clients = [[names.get("client") for _, names in split] for split in (train, test)]
        columns = {"client": (clients[0], clients[1])} if "client" in levels else {}
        return replace(decoded, test=decoded.test if test else None, columns=columns)

    return Found([file for file, _ in train + test], read)


def _found(train_folder: Node, test: Labelled, wanted: Wanted, lists: Sequence[Node] = ()) -> Found:
    train = _by_class(train_folder)

    def read() -> Decoded:
        known = {name for _, name in train}
        for folder in train_folder.folders():
            if clean_name(folder.name) not in known:
                raise InputError(f"{folder} holds no images")
        for file, name in test:
            if name not in known and (wanted.num_classes or wanted.name == "tiny-imagenet"):
                raise InputError(f"{file} is of class {name!r}, which has no folder in {train_folder}")
        return _decoded(train, test, list(known), train_folder, wanted)

    return Found([*(file for file, _ in train + test), *lists], read)


def _decoded(train: Labelled, test: Labelled, names: list[str], origin: Node, wanted: Wanted) -> Decoded:
    from fedalign.data.images.pictures import Encoded, choose_shape, decode

    names = sorted_names(names)
    classes, labels = label_classes(names, wanted, origin, numbered=False)
    unseen = sorted({name for _, name in test} - set(names))
    label_of = dict(zip([*names, *unseen], [*labels, *range(len(names), len(names) + len(unseen))], strict=True))

    def encoded(files: Labelled) -> Iterator[Encoded]:
        return ((file.read(), label_of[name], file.path) for file, name in files)

    shape = choose_shape(encoded(train), wanted)
    splits = decode(encoded(train), shape, wanted), decode(encoded(test), shape, wanted)
    return Decoded(classes + unseen, *splits, len(train) + len(test))


def _annotated(files: list[Node], annotations: Node) -> Labelled:
    by_name = {file.name.lower(): file for file in files}
    labelled = {}
    for number, line in enumerate(_text(annotations).splitlines(), 1):
        fields = line.split()
        if len(fields) == 1:
            raise InputError(f"{annotations}, line {number}: expected a file name and a class")
        if fields:
            if fields[0].lower() not in by_name:
                raise InputError(f"{annotations}, line {number}: the image {fields[0]} is missing")
            labelled[fields[0].lower()] = fields[1]
    for name, file in by_name.items():
        if name not in labelled:
            raise InputError(f"{file} has no line in {annotations.name}, which may be cut short")
    return [(by_name[name], label) for name, label in labelled.items()]


def _by_class(split: Node) -> Labelled:
    if loose := list(filter(_is_image, split.files())):
        raise InputError(f"{loose[0]} is in no class folder; move it into its class's folder, or out of {split.name}/")
    folders = [(folder, clean_name(folder.name)) for folder in split.folders()]
    return [(file, name) for folder, name in folders for file in _images(folder)]


def _has_classes(split: Node, train: Node) -> bool:
    """False for a split whose images lie loose, or all in one folder such as images/ that is no class."""
    folders = split.folders()
    if len(folders) != 1:
        return bool(folders)
    known = {clean_name(name) for name in train.children}
    return any(clean_name(folder.name) in known for folder in (folders[0], *folders[0].folders()))


def _named(folder: Node, names: Sequence[str]) -> list[Node]:
    return [child for name in names for child in folder.folders() if child.name.lower() == name]


def _images(folder: Node) -> list[Node]:
    return [file for file in folder.walk() if _is_image(file)]


def _is_image(file: Node) -> bool:
    return bool(IMAGE_SUFFIX.search(file.name))


def _text(file: Node) -> str:
    with reading(file):
        return file.read().decode("utf-8-sig")
