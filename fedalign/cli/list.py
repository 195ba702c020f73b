"""`fedalign list`."""

import textwrap


def command() -> None:
    """List the ready experiments and the choices for each method."""
    from fedalign.config import data, local, model, plasticity, ready_configs, schema, training

    print("Ready experiments")
    for name, path in ready_configs().items():
        _row(name, path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# "))
    print("\nChoices")
    choices = {
        "data.name": data.DATA_SETS,
        "partition.name": data.PARTITIONS,
        "model.name": (*model.BUILT_IN_MODELS, *model.HUBS),
        "strategy.name": training.STRATEGIES,
        "strategy.aggregator": training.AGGREGATORS,
        "local.name": local.LOCAL_METHODS,
        "stream.name": data.STREAMS,
        "reset.name": plasticity.RESETS,
        "barrier.align": schema.ALIGNMENTS,
    }
    for key, names in choices.items():
        _row(key, ", ".join(names))


def _row(name: str, text: str) -> None:
    print(textwrap.fill(text, 110, initial_indent=f"  {name:<28} ", subsequent_indent=" " * 31, break_on_hyphens=False))
