"""The command-line interface."""

import argparse
import decimal
import inspect
import os
import sys
from collections.abc import Sequence
from typing import Any

from torchlot._core import validate_positive
from torchlot.data import PoissonSampler, StratifiedSampler, Stream, StreamSampler
from torchlot.tools.auditing import Audit, audit
from torchlot.tools.budgeting import budget
from torchlot.tools.reports import Report, escape_unprintable
from torchlot.tools.simulation import simulate

_AUDIT_OPTIONS = inspect.signature(audit).parameters


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="torchlot")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, run, add_options, description in (
        ("demo", _run_demo, None, "train privately on scikit-learn's digits"),
        ("simulate", _run_simulate, _add_simulate_options, "run a sampler, and report its mixture"),
        (
            "budget",
            _run_budget,
            _add_budget_options,
            "convert between epsilon and the noise multiplier",
        ),
        ("audit", _run_audit, _add_audit_options, "check the trainer's epsilon with canaries"),
    ):
        command = commands.add_parser(name, help=description, description=description)
        command.set_defaults(run=run)
        if add_options is not None:
            add_options(command)
            command.add_argument("--json", action="store_true", help="print the report as JSON")
    arguments = parser.parse_args(argv)
    try:
        if report := arguments.run(arguments):
            print(report.to_json() if arguments.json else report, flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Python's flush on exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, ImportError) as error:
        parser.exit(2, f"torchlot {arguments.command}: error: {escape_unprintable(str(error))}\n")
    if isinstance(report, Audit) and not report.passed:
        parser.exit(1)


def _add_mixture_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "--stream",
        action="append",
        nargs="+",
        required=True,
        metavar=("NAME SIZE", "WEIGHT"),
        help="one source, such as: web 1e6 0.7. WEIGHT is a proportion, repeat=R or choose=N, and "
        "by default the size",
    )
    add(
        "--batch-size",
        type=_parse_number,
        required=True,
        help="over all ranks; for poisson, the mean",
    )
    add("--max-batch-size", type=_parse_number, help="truncate Poisson batches to this size")
    length_options = command.add_mutually_exclusive_group()
    length_options.add_argument("--epochs", type=_parse_number, default=1, help="default: 1")
    length_options.add_argument("--steps", type=_parse_number, help="in place of --epochs")


def _add_simulate_options(command: argparse.ArgumentParser) -> None:
    _add_mixture_options(command)
    add = command.add_argument
    methods = ("stratified", "per_stream", "poisson")
    add("--sampler", choices=methods, default="stratified", help="default: stratified")
    add("--ranks", type=_parse_number, default=1, help="the world size; default: 1")
    add("--shuffle-block-size", type=_parse_number, help="default: the stream's size")
    add("--padding-multiple", type=_parse_number, help="default: 32 for poisson, and else 1")
    add("--seed", type=int, default=0, help="default: 0")
    add(
        "--plot",
        metavar="FILE",
        help="plot the mixture beside a uniform shuffle, as PNG, SVG or PDF",
    )


def _add_budget_options(command: argparse.ArgumentParser) -> None:
    _add_mixture_options(command)
    command.add_argument("--delta", type=float, default=1e-5, help="default: 1e-5")
    noise_options = command.add_mutually_exclusive_group(required=True)
    noise_options.add_argument(
        "--epsilon", type=float, help="compute the noise multiplier for this budget"
    )
    noise_options.add_argument(
        "--noise-multiplier", type=float, help="compute epsilon for this multiplier"
    )


def _add_audit_options(command: argparse.ArgumentParser) -> None:
    def add(flag: str, value_type: Any, description: str) -> None:
        command.add_argument(flag, type=value_type, help=f"{description}; default: %(default)s")

    add("--noise-multiplier", float, "the noise's standard deviation, in clip norms")
    add("--rate", float, "the sampling probability of an example")
    add("--steps", _parse_number, "the number of training steps")
    add("--delta", float, "the delta at which epsilon is measured")
    add("--canaries", _parse_number, "the size of the dataset")
    add("--device", str, "the device to train on")
    add("--seed", int, "makes the audit reproducible")
    command.set_defaults(**{name: option.default for name, option in _AUDIT_OPTIONS.items()})


def _run_demo(_: argparse.Namespace) -> None:
    from torchlot.tools.demo import run_demo

    run_demo()


def _run_simulate(arguments: argparse.Namespace) -> Report:
    shared_options = {"seed": arguments.seed, "rank": 0, "world_size": arguments.ranks}
    sampler: StreamSampler
    if arguments.sampler == "poisson":
        if arguments.shuffle_block_size is not None:
            raise ValueError(
                "--sampler poisson does not shuffle in blocks: omit --shuffle-block-size"
            )
        sampler = _create_poisson_sampler(arguments, **shared_options)
    elif arguments.max_batch_size is not None:
        raise ValueError(
            "--max-batch-size applies only to Poisson batches: add --sampler poisson, or omit it"
        )
    else:
        sampler = StratifiedSampler(
            list(map(_parse_stream, arguments.stream)),
            arguments.batch_size,
            method=arguments.sampler,
            shuffle_block_size=arguments.shuffle_block_size,
            **shared_options,
        )
    return simulate(
        sampler,
        _resolve_steps(arguments, sampler),
        padding_multiple=arguments.padding_multiple,
        plot=arguments.plot,
    )


def _run_budget(arguments: argparse.Namespace) -> Report:
    sampler = _create_poisson_sampler(arguments)
    return budget(
        sampler,
        delta=arguments.delta,
        epsilon=arguments.epsilon,
        noise_multiplier=arguments.noise_multiplier,
        steps=_resolve_steps(arguments, sampler),
    )


def _run_audit(arguments: argparse.Namespace) -> Report:
    return audit(**{name: getattr(arguments, name) for name in _AUDIT_OPTIONS})


def _create_poisson_sampler(arguments: argparse.Namespace, **options: Any) -> PoissonSampler:
    streams = list(map(_parse_stream, arguments.stream))
    return PoissonSampler(
        streams, arguments.batch_size, max_batch_size=arguments.max_batch_size, **options
    )


def _resolve_steps(arguments: argparse.Namespace, sampler: StreamSampler) -> Any:
    if arguments.steps is not None:
        return arguments.steps
    steps = validate_positive("--epochs", arguments.epochs) * len(sampler)
    return max(round(steps, 0), 1)


def _parse_stream(values: list[str]) -> Stream:
    flag = f"--stream {' '.join(values)!r}"
    if len(values) not in (2, 3):
        raise ValueError(f"{flag}: write --stream NAME SIZE [WEIGHT], as in --stream web 1e6 0.7")
    name, size, *weights = values
    settings = {
        option or "proportion": text
        for option, _, text in (weight.rpartition("=") for weight in weights)
    }
    if not settings.keys() <= {"proportion", "repeat", "choose"}:
        raise ValueError(f"{flag}: write the weight as a proportion, repeat=R or choose=N")
    try:
        return Stream(
            _parse_number(size), name=name, **{k: _parse_number(v) for k, v in settings.items()}
        )
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"{flag}: {error}") from None


def _parse_number(text: str) -> Any:
    """Returns an exact int if `text` is integral, and otherwise a float."""
    try:
        approximate, exact = float(text), decimal.Decimal(text)
    except (ValueError, decimal.InvalidOperation):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number: write it as 1000000, 1_000_000 or 1e6"
        ) from None
    return int(exact) if abs(approximate) < 1e30 and exact == int(exact) else approximate
