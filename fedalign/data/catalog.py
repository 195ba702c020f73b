"""The published data sets: their classes, layouts, usual folder names and downloads."""

import re
from dataclasses import dataclass

from fedalign.data.downloads import Download
from fedalign.data.images.arrow import parquet_files
from fedalign.data.images.folders import class_folders, tiny_imagenet
from fedalign.data.images.published import IDX_FILES, binary_batches, idx_files, python_batches
from fedalign.data.readers.base import FolderLayout, Wanted
from fedalign.data.readers.tree import ARCHIVE_SUFFIX

GENERAL_LAYOUTS: tuple[FolderLayout, ...] = (parquet_files, class_folders)
# Only these may follow a data set's name: CIFAR-10-C and MNIST-M are other data sets.
LAYOUT_WORDS = "batches|py|python|bin|binary|folders?|parquet|hf|pngs?|images|raw|data|dataset|200"


@dataclass(frozen=True)
class Published:
    """A published data set: what is known of it, the layouts that it is found in, and its download."""

    wanted: Wanted
    layouts: tuple[FolderLayout, ...]
    download: Download


def _gzipped_idx(*checksums: str) -> dict[str, str]:
    return {f"{name}.gz": md5 for name, md5 in zip(IDX_FILES, checksums, strict=True)}


CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
FASHION_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)

CATALOG = {
    entry.wanted.name: entry
    for entry in (
        Published(
            Wanted("cifar10", 10, CIFAR10_CLASSES, (32, 32, 3)),
            (python_batches, binary_batches, *GENERAL_LAYOUTS),
            Download(
                "https://www.cs.toronto.edu/~kriz/", {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"}
            ),
        ),
        Published(
            Wanted("cifar100", 100, None, (32, 32, 3)),
            (python_batches, binary_batches, *GENERAL_LAYOUTS),
            Download(
                "https://www.cs.toronto.edu/~kriz/", {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"}
            ),
        ),
        Published(
            Wanted("tiny-imagenet", 200, None, (64, 64, 3)),
            (tiny_imagenet, *GENERAL_LAYOUTS),
            Download("http://cs231n.stanford.edu/", {"tiny-imagenet-200.zip": "90528d7ca1a48142e341f4ef8d21d0de"}),
        ),
        Published(
            Wanted("mnist", 10, tuple("0123456789"), (28, 28, 1)),
            (idx_files, *GENERAL_LAYOUTS),
            Download(
                "https://ossci-datasets.s3.amazonaws.com/mnist/",
                _gzipped_idx(
                    "f68b3c2dcbeaaa9fbdd348bbdeb94873",
                    "d53e105ee54ea40749a09fcbcd1e9432",
                    "9fb629c4189551a2d022fa330f9573f3",
                    "ec29112dd5afa0611ce80d1b7f02629c",
                ),
                "MNIST/raw",
            ),
        ),
        Published(
            Wanted("fashion-mnist", 10, FASHION_CLASSES, (28, 28, 1)),
            (idx_files, *GENERAL_LAYOUTS),
            Download(
                "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
                _gzipped_idx(
                    "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
                    "25c81989df183df01b3e8a0aad5dffbe",
                    "bef4ecab320f06d8554ea6380940ec79",
                    "bb300cfdad3c16e7a12a480ee83cd310",
                ),
                "FashionMNIST/raw",
            ),
        ),
    )
}
SHAKESPEARE = Download(
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/",
    {"input.txt": "6fb458f1232090904fb40fe944165e91"},
    "shakespeare",
)


def named_after(file_name: str) -> str | None:
    """The published data set that a folder or archive is named after, such as cifar10 for cifar-10-batches-py."""
    letters = re.sub(r"[\W_]", "", ARCHIVE_SUFFIX.sub("", file_name)).lower()
    return next((name for name in CATALOG if re.fullmatch(f"{name.replace('-', '')}({LAYOUT_WORDS})*", letters)), None)
