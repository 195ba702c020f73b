"""Settings for the data, its split among clients and its stream of tasks."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from fedalign.config.base import Float, Int, OneOf, Section, as_list

TEXTS = ("shakespeare", "text")
DATA_SETS = (
    "cifar10",
    "cifar100",
    "tiny-imagenet",
    "mnist",
    "fashion-mnist",
    "fashion-mnist-sample",
    "folder",
    "npz",
    "huggingface",
    *TEXTS,
)
PARTITIONS = ("dirichlet", "iid", "shards", "labels", "quantity", "shared", "file", "natural")
STREAMS = ("none", "permuted", "shuffled", "random-label", "noisy", "class-pairs")
MAX_CLIENTS = 1_000_000
MAX_IMAGE_SIDE = 1024


class DataSettings(Section):
    name: Annotated[str, OneOf(DATA_SETS, importable=True)] = "cifar10"
    """The data set. A factory returns a training and a test torch Dataset."""
    root: str | None = None
    """The data set's folder, its parent or its archive. Unset: `$FEDALIGN_DATA`, else the user's cache folder."""
    dataset: str | None = None
    """For `huggingface`: its name on the Hub, such as `flwrlabs/femnist`; `root` is then the cache to use. Unset: the
    data set in the folder `root`."""
    subset: str | None = None
    """For `huggingface`: which of the data set's configurations."""
    layout: str | None = None
    """For `folder`: what each level of folders names, such as `client/class` or `client/split/class`."""
    image_column: str | None = None
    """For parquet and `huggingface`: the column of images. Unset: `img`, `image`, or the only one of images."""
    label_column: str | None = None
    """Likewise the column of labels. Unset: `fine_label`, `label`, `labels`, or the only one of classes."""
    test_share: Float = Field(0.1, gt=0, lt=1)
    """The share held out for testing, if the data has no test split. The same for every seed."""
    train_size: Int | None = Field(None, ge=1)
    """Use this many training examples, validation included, with the classes in proportion. Unset: all."""
    test_size: Int | None = Field(None, ge=1)
    """Use this many test examples, with the classes in proportion. Unset: all."""
    validation: Float = Field(0.0, ge=0)
    """Training examples held out for validation: a share if under 1, else a count. The same for every seed."""
    augment: Annotated[list[Annotated[str, OneOf(("crop", "flip"))]], BeforeValidator(as_list)] = []
    """Training augmentations: `crop` pads by 4 and crops at random; `flip` mirrors half of the images."""
    pad_mode: Annotated[str, OneOf(("zeros", "reflect"))] = "zeros"
    """How `crop` pads the image."""
    normalize: bool = True
    """Standardise each channel. If false, images lie in [0, 1] and float data stays as it is."""
    mean: Annotated[list[Float], BeforeValidator(as_list)] | None = None
    """Channel means, on the [0, 1] scale. Unset: those of the data set's whole training split."""
    std: Annotated[list[Annotated[Float, Field(gt=0)]], BeforeValidator(as_list)] | None = None
    """Channel standard deviations. Unset: those of the data set's whole training split."""
    resize: Int | None = Field(None, ge=1, le=MAX_IMAGE_SIDE)
    """Resize images to a square of this side."""
    channels: Int | None = Field(None, ge=1, le=4)
    """Repeat grey images to this many channels, for a colour model. Unset: the data's own."""
    classes: list[Int | str] | None = None
    """Keep only these classes, by name or number. Unset: all."""
    context: Int = Field(128, ge=1, le=1_000_000)
    """For `shakespeare` and `text`: the tokens in a window, which is one example."""
    tokenizer: str | None = None
    """For those too: a Hugging Face tokeniser's name or folder. Unset: characters, or a pretrained model's own."""
    tokens: bool = False
    """The factory's examples are sequences of token ids, not images."""
    vocabulary: Int | None = Field(None, ge=1, le=10_000_000)
    """With `tokens`: the number of ids. Unset: up to the highest in the data."""
    pad_token: Int | None = Field(None, ge=0, lt=10_000_000)
    """With `tokens`: the id that stands for padding."""

    @property
    def is_text(self) -> bool:
        return self.name in TEXTS or (self.tokens and ":" in self.name)


class PartitionSettings(Section):
    name: Annotated[str, OneOf(PARTITIONS, importable=True)] = "dirichlet"
    """How training examples are divided. With `shared`, every client holds everything. With `natural`, the data says
    who holds what. A path names a Flower Datasets partitioner."""
    clients: Int = Field(20, ge=1, le=MAX_CLIENTS)
    """The number of clients."""
    alpha: Float = Field(0.5, gt=0)
    """Concentration for `dirichlet` and `quantity`; smaller is more skewed."""
    balanced: bool = False
    """With `dirichlet`, give no more to a client that already holds an even share."""
    shards_per_client: Int = Field(2, ge=1)
    """For `shards`: how many equal runs of the label-sorted examples each client gets."""
    labels_per_client: Int = Field(2, ge=1)
    """For `labels`: how many classes each client holds."""
    file: str | None = None
    """For `file`: a JSON file of each client's indices into the whole training set, counted from 0."""
    column: str | None = None
    """For `natural`: the column that names an example's client. Unset: whichever of `client`, `client_id`, `user_id`
    and `writer_id` the data has."""
    max_clients: Int | None = Field(None, ge=1)
    """For `natural`: use a seeded sample of this many clients. Unset: all."""
    args: dict[str, Any] = {}
    """Keyword arguments for a partitioner given by path."""


class StreamSettings(Section):
    name: Annotated[str, OneOf(STREAMS)] = "none"
    """What changes from task to task."""
    rounds_per_task: Int = Field(4, ge=1)
    """Rounds before the next task."""
    earlier_tasks: Int = Field(3, ge=0)
    """At each task's end, also score this many of the tasks just before it."""
    task_size: Int = Field(256, ge=1)
    """For `permuted` on `shakespeare` or `text`: the windows that each task draws afresh."""
