"""`fedalign star`: train a star model, and judge it on models that it never saw."""

import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from fedalign.cli.merging.model_set import Member, ModelSet
from fedalign.cli.merging.outputs import Terminal, model_outputs, save_model, write_page
from fedalign.cli.merging.paths import BarrierStudy, Pair, measure_pairs
from fedalign.cli.merging.tables import ensembles_table, members_table, number
from fedalign.config import Config
from fedalign.errors import InputError
from fedalign.fusion import ensemble, star_ensemble, train_star
from fedalign.fusion.states import State, snapshot
from fedalign.report.text import TextTable, counted
from fedalign.training.optimizers import build_optimizer
from fedalign.training.schedules import Schedule
from fedalign.util.formats import percent

# Stand-ins for held-out models, when there are too few of those to measure a barrier between.
_STAND_INS = 2
# The share of the sources' accuracy that a star may lose without a warning.
_LARGE_LOSS = 0.05


def make_star(sources: Sequence[Path], held_out: Sequence[Path], config: Config, out: Path, *, own_loss: float) -> None:
    """Train a star of `sources`, save it to `out`, and print its barriers to the `held_out` models."""
    out, report = model_outputs(out, report=config.output.report)
    terminal, models = Terminal(), ModelSet(config, [*sources, *held_out])
    models.check_output(out)
    seen, unseen = models.members[: len(sources)], models.members[len(sources) :]
    _check_unseen(seen, unseen)
    terminal.table(members_table(seen, models.judging.asked, "Sources", numbered=False))
    if unseen:
        terminal.table(members_table(unseen, models.judging.asked, "Held out", numbered=False))
    terminal.warn(models.near_chance())
    if not unseen:
        terminal.warn(["without --held-out, barriers are to the star's own sources, which flatters it"])

    state, matched = _train(models, terminal, [member.state for member in seen], own_loss)
    star = models.member(str(out), state, models.data)
    save_model(state, out, config, models.description)
    terminal.warn(_poor_star(star, seen))

    # An ensemble holds all its logits, and those of tokens or pixels are many.
    held = models.data.data.at_most(models.data.size("test"))
    test = models.data.batches("test", stop=held)
    scores = {
        "The star": ensemble(models.model, [state], test),
        "The star's model average": star_ensemble(
            models.model, state, matched, test, calibration=models.training_sample, seed=config.seed
        ),
        "Plain ensemble of the sources": ensemble(models.model, matched, test),
    }
    others = [*unseen, *seen[: max(0, _STAND_INS - len(unseen))]]
    study = measure_pairs(models, terminal, [star, *others], "weight", split="train")
    terminal.warn(study.notes)
    kinds = _pairs_by_kind(study, len(unseen))
    tables = [
        *([members_table([star], models.judging.asked, "The star", numbered=False)] if models.judging.asked else []),
        _barriers_table(study, kinds),
        ensembles_table("Predictions", scores, f"On {held:,} test examples."),
    ]
    for table in tables:
        terminal.table(table)
    terminal.say(f"Model: {out}")
    if report:
        means = {kind.lower(): statistics.fmean(pair.last.loss_barrier for pair in kinds[kind]) for kind in kinds}
        headline = {f"Loss barrier, {kind}": mean for kind, mean in means.items()}
        found = ", and ".join(f"{number(mean)} {kind.replace('star', 'from the star')}" for kind, mean in means.items())
        answer = f"After matching, the loss barrier is {found}."
        from fedalign.cli.merging.page import paths_page  # Matplotlib takes a second to import

        page = paths_page("A star model", models, terminal, study, tables, headline, answer=answer)
        write_page(report, page, terminal)


def _check_unseen(seen: Sequence[Member], unseen: Sequence[Member]) -> None:
    for member in unseen:
        for source in seen:
            if all(torch.equal(tensor, source.state[name]) for name, tensor in member.state.items()):
                raise InputError(f"--held-out {member.name} is not held out: it is the source {source.name}")


def _poor_star(star: Member, sources: Sequence[Member]) -> Iterator[str]:
    """A note if the star trained badly. Its high loss lifts the chord, so it can show the lowest barriers."""
    usual = statistics.fmean(source.score.accuracy for source in sources)
    if star.score.accuracy < (1 - _LARGE_LOSS) * usual:
        yield (
            f"the star scores {percent(star.score.accuracy)} and its sources {percent(usual)}, which flatters its "
            "barriers; try more rounds, another client.lr or a larger --own-loss"
        )


def _train(models: ModelSet, terminal: Terminal, sources: list[State], own_loss: float) -> tuple[State, list[State]]:
    """Train for as long, and at the same rates, as a run of the config whose one client holds all the data."""
    client, model = models.config.client, models.build(draw=("star", "initialisation"))
    optimizer, rates = build_optimizer(model.parameters(), client), Schedule(client, models.config.rounds)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda epoch: rates(min(1 + epoch // client.epochs, models.config.rounds)) / client.lr
    )
    if limit := client.clip:

        def clip(*_: object) -> None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), limit)

        optimizer.register_step_pre_hook(clip)
    if models.config.methods:
        terminal.warn(["the star trains on its own loss, without the methods of local.name"])
    epochs = models.config.rounds * client.epochs
    terminal.say(f"Training the star for {counted(epochs, 'epoch')} (rounds × client.epochs).\n")
    with terminal.progress("Star", epochs) as advance:

        def after_epoch() -> None:
            schedule.step()
            advance()

        matched = train_star(
            model,
            sources,
            models.data.training_epochs(),
            optimizer,
            epochs=epochs,
            own_loss=own_loss,
            seed=models.config.seed,
            after_epoch=after_epoch,
        )
    return snapshot(model), matched


def _pairs_by_kind(study: BarrierStudy, unseen: int) -> dict[str, list[Pair]]:
    """Group the pairs of `study`, whose members are the star, then `unseen` held-out models, then any stand-ins."""
    to_star = [pair for pair in study.pairs if pair.first == 0 and (pair.second <= unseen or not unseen)]
    regular = [pair for pair in study.pairs if pair.first > 0]
    kinds = {"Star to held-out models" if unseen else "Star to sources": to_star, "Between regular models": regular}
    return {kind: pairs for kind, pairs in kinds.items() if pairs}


def _barriers_table(study: BarrierStudy, kinds: dict[str, list[Pair]]) -> TextTable:
    def row(label: str, pairs: list[Pair]) -> list[str]:
        barriers = [pair.last.loss_barrier for pair in pairs]
        ends = [statistics.fmean(pair.last.loss[end] for pair in pairs) for end in (0, -1)]
        figures = (statistics.fmean(barriers), min(barriers), max(barriers), *ends)
        return [label, str(len(pairs)), *map(number, figures)]

    rows = [row(kind, pairs) for kind, pairs in kinds.items()]
    header = ["Paths", "Pairs", "Loss barrier", "Lowest", "Highest", "Loss at the start", "Loss at the end"]
    return TextTable("Barriers after matching", header, rows, study.conditions)
