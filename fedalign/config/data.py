"""Settings for the data, its split among clients and its stream of tasks."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from fedalign.config.base import PATH, Float, Int, OneOf, Section, UsedIf, as_list, used_if_set, used_with

TEXTS = ("shakespeare", "text")
TABLES = ("table", "leaf")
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
    *TABLES,
)
PARTITIONS = ("dirichlet", "iid", "shards", "labels", "quantity", "shared", "file", "natural")
TASKS = ("classification", "regression", "multi-label", "segmentation", "generation")
STREAMS = ("none", "permuted", "shuffled", "random-label", "noisy", "class-pairs")
_GROUPED_BY = {
    "regression": "the range in which an example's label lies",
    "multi-label": "an example's rarest label",
    "segmentation": "the class that is most over-represented in an example's mask",
}
_PROMPT_FORMATS = ("chat", "plain", "encoder-decoder")
_FILTERS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")
MAX_CLIENTS = 1_000_000
MAX_IMAGE_SIDE = 1024
DEFAULT_CONTEXT = 128

_FOR_TABLE = used_with("name", "table")
_FOR_GENERATION = used_with("task", "generation")
_FOR_OWN_FILES = used_with("name", "folder", "huggingface", *TEXTS, *TABLES)
_FOR_TEXT_OR_TABLE = used_with("name", *TEXTS, *TABLES)
_WITH_TEXTS = UsedIf("text_column", lambda data: data.name != "table" or data.is_text)
_WITH_TOKENS = UsedIf("tokens", lambda data: data.tokens and ":" in data.name)
_WITH_STREAM = used_with("name", *STREAMS[1:], swappable=True)


def _name(value: Any) -> Any:
    """Turn a number into text: a column may be called 2020, which TOML and the command line take for a number."""
    return str(value) if type(value) in (int, float) else value


def _names(value: Any) -> Any:
    return list(map(_name, as_list(value)))


_Column = Annotated[str, BeforeValidator(_name)]
_Means = Annotated[list[Float], BeforeValidator(as_list)]
_Deviations = Annotated[list[Annotated[Float, Field(gt=0)]], BeforeValidator(as_list)]


class DataSettings(Section):
    name: Annotated[str, OneOf(DATA_SETS, importable=True)] = "cifar10"
    """The data set. A factory returns a training and a test torch Dataset."""
    root: str | None = None
    """The data set's folder, its parent or its archive. Unset: `$FEDALIGN_DATA`, else the user's cache folder."""
    dataset: Annotated[str | None, used_with("name", "huggingface")] = None
    """For `huggingface`: its name on the Hub, such as `flwrlabs/femnist`; `root` is then the cache to use. Unset: the
    data set in the folder `root`."""
    subset: Annotated[str | None, used_with("name", "huggingface")] = None
    """For `huggingface`: which of the data set's configurations."""
    layout: Annotated[str | None, used_with("name", "folder")] = None
    """For `folder`: what each level of folders names, such as `client/class` or `client/split/class`."""
    image_column: Annotated[str | None, used_with("name", "folder", "huggingface")] = None
    """For parquet and `huggingface`: the column of images. Unset: `img`, `image`, or the only one of images."""
    label_column: Annotated[_Column | None, used_with("name", "folder", "huggingface", "table")] = None
    """For those and `table`: the column of labels. Unset: `label` or `labels`; with images also `fine_label`, or the
    only one of classes. In `generation`, the answers."""
    text_column: Annotated[list[str], BeforeValidator(_names), Field(max_length=2), used_with("name", *TABLES)] = []
    """For `table`: the column of texts, or a pair of them. Empty: the other columns are features. In `generation`,
    the prompts; a second column is added to the first."""
    client_column: Annotated[_Column | None, _FOR_OWN_FILES] = None
    """The column that names an example's client; `auto` is whichever of `client`, `client_id`, `user_id` and
    `writer_id` the data has. It is no feature, and each client keeps a training example. Unset: the partition's."""
    ignore_columns: Annotated[list[str], BeforeValidator(_names), _FOR_TABLE] = []
    """For `table`: columns that are not features."""
    keep_columns: Annotated[list[str], BeforeValidator(_names), _FOR_TABLE] = []
    """For `table`: columns that are features although they look like row numbers."""
    category_columns: Annotated[list[str], BeforeValidator(_names), _FOR_TABLE] = []
    """For `table`: columns of categories that look like numbers."""
    train_files: Annotated[list[str], BeforeValidator(_names), _FOR_TABLE] = []
    """For `table`: the training files in the folder `root`, by name or by a pattern such as `*.data`. Each file is a
    client, unless it has a column of clients. Empty: the files named after the split."""
    test_files: Annotated[list[str], BeforeValidator(_names), _FOR_TABLE] = []
    """With `train_files`: the test files. Empty: `test_share` is held out."""
    join_names: bool = True
    """Classes, and a table's categories and clients, are joined if their names differ only in case, spaces, leading
    zeros or a final full stop."""
    task: Annotated[str, OneOf(TASKS)] = "classification"
    """What a label is: a class, a number, a 0 or 1 for each of several labels, a class for each pixel, or a text."""
    label_columns: Annotated[list[str], BeforeValidator(_names), _FOR_TABLE, used_with("task", "multi-label")] = []
    """For a `multi-label` table: the columns of 0 or 1, one for each label. Empty: `label_column` holds lists."""
    ignore_label: Annotated[Int | None, used_with("task", "segmentation")] = None
    """For `segmentation`: the value, often 255, of the pixels that count towards no loss and no metric."""
    header: Annotated[bool, _FOR_TABLE] = True
    """For `table`: a row of a text file names the columns. If false, they are called `0`, `1` and so on."""
    separator: Annotated[str | None, _FOR_TABLE] = Field(None, pattern=r"^[\t !#-~]$")
    """For `table`: the character between cells. Unset: whichever comma, semicolon, tab or `|` divides the rows
    evenly."""
    missing: Annotated[list[str], BeforeValidator(_names), _FOR_TABLE] = []
    """For `table`: cells that stand for a missing value, besides an empty cell, `?`, `NA`, `NaN` and `null`."""
    encoding: Annotated[str, _FOR_TABLE] = "utf-8"
    """For `table`: the encoding of CSV, TSV and JSON-lines files, such as `cp1252` or `utf-16`."""
    decimal: Annotated[Literal[".", ","], _FOR_TABLE] = "."
    """For `table`: the decimal mark."""
    thousands: Annotated[Literal["", ".", ",", "'", " "] | None, _FOR_TABLE] = None
    """For `table`: the separator of thousands, or `""` for none. With `"."`, the decimal mark is a comma. Unset: none,
    and a column in which `1.234` could mean either is refused."""
    quoted: Annotated[bool, _FOR_TABLE] = True
    """For `table`: a cell of a CSV or TSV file may stand in double quotes. If false, quotes are ordinary text."""
    test_share: Annotated[Float, _FOR_OWN_FILES] = Field(0.1, gt=0, lt=1)
    """The share held out for testing, if the data has no test split. The same for every seed."""
    train_size: Int | None = Field(None, ge=1)
    """Use this many training examples, validation included, with the classes in proportion. Unset: all."""
    test_size: Int | None = Field(None, ge=1)
    """Use this many test examples, with the classes in proportion. Unset: all."""
    validation: Float = Field(0.0, ge=0)
    """Training examples held out for validation: a share if under 1, else a count. The same for every seed."""
    augment: Annotated[list[Annotated[str, OneOf(("crop", "flip"))]], BeforeValidator(as_list)] = []
    """Training augmentations: `crop` pads by 4 and crops at random; `flip` mirrors half of the images."""
    pad_mode: Annotated[str, OneOf(("zeros", "reflect")), used_with("augment", "crop")] = "zeros"
    """How `crop` pads the image."""
    normalize: Annotated[bool, UsedIf("name", lambda data: not data.is_text or data.is_regression)] = True
    """Standardise each channel or column. If false, images lie in [0, 1] and other numbers stay as they are."""
    mean: Annotated[_Means | None, used_if_set("normalize")] = None
    """Channel means, on the [0, 1] scale. Unset: those of the training images, less any held out for testing."""
    std: Annotated[_Deviations | None, used_if_set("normalize")] = None
    """Channel standard deviations. Unset: those of the training images, less any held out for testing."""
    resize: Int | None = Field(None, ge=1, le=MAX_IMAGE_SIDE)
    """Resize images to a square of this side."""
    interpolation: Annotated[str, OneOf(_FILTERS)] | None = None
    """Pillow's filter for `resize`. Unset: `bilinear`, or a pretrained model's own."""
    centre_crop: Float | None = Field(None, ge=0.25, le=1)
    """Resize to a side of `resize` over this share, and keep the centre. Unset: 1, or a pretrained model's own."""
    keep_aspect: bool | None = None
    """Resize the shorter side and crop the longer side, so that nothing is squashed. Unset: no, or as a pretrained
    model has it."""
    crop_rounding: Literal["even", "down"] | None = None
    """How a crop's odd margin is halved: `even` as in timm and torchvision, `down` as in transformers. Unset: `even`,
    or a pretrained model's own."""
    bgr: bool | None = None
    """Give the model the channels in reverse order; `mean` and `std` are then in that order. Unset: no, or as a
    pretrained model has them."""
    channels: Int | None = Field(None, ge=1, le=4)
    """Repeat grey images to this many channels, for a colour model. Unset: the data's own."""
    classes: list[Int | str] | None = None
    """Keep only these classes or, in multi-label, labels, by name or number. In segmentation the pixels of other
    classes are ignored. Unset: all."""
    context: Annotated[Int | None, _FOR_TEXT_OR_TABLE, _WITH_TEXTS] = Field(None, ge=1, le=1_000_000)
    """For `shakespeare` and `text`: the tokens in a window, which is one example. For a table's texts: the most
    tokens that a text keeps. Unset: 128, or for texts to classify a pretrained model's own length. For `generation`:
    the most tokens that a prompt keeps, with its template; unset, 512 or what the model has room for."""
    tokenizer: Annotated[str | None, _FOR_TEXT_OR_TABLE, _WITH_TEXTS] = None
    """For those too: a Hugging Face tokeniser's name or folder. Unset: characters, or a pretrained model's own."""
    alphabet: Annotated[str | None, _FOR_TEXT_OR_TABLE, _WITH_TEXTS] = None
    """For text as characters: all the characters, in the order of their ids. Unset: those of the `model.init` run, else
    the text's own, sorted."""
    prompt_format: Annotated[Annotated[str, OneOf(_PROMPT_FORMATS)] | None, _FOR_GENERATION] = None
    """For `generation`: `chat` uses the tokeniser's chat template; `plain` is the prompt, a line break, the answer and
    the end token; `encoder-decoder` keeps the two apart. Unset: whichever suits the pretrained model or tokeniser."""
    answer_tokens: Annotated[Int | None, _FOR_GENERATION] = Field(None, ge=1, le=1_000_000)
    """For `generation`: the most tokens in an answer, given or generated. A longer answer in the table is refused, and
    never cut. Unset: 256, or half of a pretrained model's positions if that is fewer."""
    tokens: Annotated[bool, used_with("name", PATH)] = False
    """The factory's examples are sequences of token ids, not images."""
    vocabulary: Annotated[Int | None, UsedIf("tokens", lambda data: data.is_text or data.name == "leaf")] = Field(
        None, ge=1, le=10_000_000
    )
    """The number of token ids. With `tokens`, unset: up to the highest in the data. With a tokeniser, unset: its own,
    or a pretrained model's if that has fewer."""
    pad_token: Annotated[Int | None, _WITH_TOKENS] = Field(None, ge=0, lt=10_000_000)
    """With `tokens`: the id that stands for padding."""

    @property
    def is_text(self) -> bool:
        has_texts = self.name in TABLES and bool(self.text_column)
        return self.name in TEXTS or has_texts or (self.tokens and ":" in self.name)

    @property
    def is_regression(self) -> bool:
        return self.task == "regression"

    @property
    def has_classes(self) -> bool:
        """Whether the task gives each example one class."""
        return self.task == "classification"

    @property
    def grouped_by(self) -> str | None:
        """What stands for an example's class in splits and partitions, in a task that has labels of another kind."""
        return _GROUPED_BY.get(self.task)


class PartitionSettings(Section):
    name: Annotated[str, OneOf(PARTITIONS, importable=True)] = "dirichlet"
    """How training examples are divided. With `shared`, every client holds everything. With `natural`, the data says
    who holds what. A path names a Flower Datasets partitioner."""
    clients: Annotated[Int, UsedIf("name", lambda split: split.name != "natural")] = Field(20, ge=1, le=MAX_CLIENTS)
    """The number of clients."""
    alpha: Annotated[Float, used_with("name", "dirichlet", "quantity", PATH, swappable=True)] = Field(0.5, gt=0)
    """Concentration for `dirichlet` and `quantity`; smaller is more skewed. `dirichlet` skews by class; in regression
    by ranges of the label, in multi-label by an example's rarest label, and in segmentation by the class that is most
    over-represented in its mask."""
    balanced: Annotated[bool, used_with("name", "dirichlet", swappable=True)] = False
    """With `dirichlet`, give no more to a client that already holds an even share."""
    shards_per_client: Annotated[Int, used_with("name", "shards", swappable=True)] = Field(2, ge=1)
    """For `shards`: how many equal runs of the label-sorted examples each client gets."""
    labels_per_client: Annotated[Int, used_with("name", "labels", swappable=True)] = Field(2, ge=1)
    """For `labels`: how many classes each client holds."""
    file: Annotated[str | None, used_with("name", "file")] = None
    """For `file`: a JSON file of each client's indices into the whole training set, counted from 0."""
    column: _Column | None = None
    """For `natural`: the column that names an example's client. Unset: `data.client_column`, or whichever of `client`,
    `client_id`, `user_id` and `writer_id` the data has. For a partitioner given by path: its `partition_by`."""
    max_clients: Annotated[Int | None, used_with("name", "natural")] = Field(None, ge=1)
    """For `natural`: use a seeded sample of this many clients. Unset: all."""
    args: Annotated[dict[str, Any], used_with("name", PATH)] = {}
    """Keyword arguments for a partitioner given by path."""


def with_client_column(data: DataSettings, partition: PartitionSettings) -> DataSettings:
    """`data`, in which an unset `client_column` is the column that `partition` takes its clients from."""
    if data.client_column:
        return data
    if partition.name == "natural" or partition.name.endswith("NaturalIdPartitioner"):
        column = partition.args.get("partition_by") if ":" in partition.name else None
        column = column or partition.column or "auto"
    else:
        # A table keeps the same features when only the partition's name is changed.
        column = partition.column if data.name == "table" else None
    return data.model_copy(update={"client_column": column})


class StreamSettings(Section):
    name: Annotated[str, OneOf(STREAMS)] = "none"
    """What changes from task to task."""
    rounds_per_task: Annotated[Int, _WITH_STREAM] = Field(4, ge=1)
    """Rounds before the next task."""
    earlier_tasks: Annotated[Int, _WITH_STREAM] = Field(3, ge=0)
    """At each task's end, also score this many of the tasks just before it."""
    task_size: Annotated[Int, used_with("name", "permuted", swappable=True)] = Field(256, ge=1)
    """For `permuted` on `shakespeare` or `text`: the windows that each task draws afresh."""
