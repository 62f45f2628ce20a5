"""The cost of a call, of padding for a compiler, of a compiled model, and of importing."""

import functools
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from torch._dynamo.testing import CompileCounter
from torch.jit._script import script
from torch.utils.data import TensorDataset

import torchlot
from steps import create_private_step
from timing import format_duration, print_table, time_interleaved
from workloads import BATCHES_PER_DATASET, WORKLOADS

BENCHMARK_DIRECTORY = Path(__file__).parent
CALLS_PER_ROUND = 200
CALLS = {
    "sum": "torch.sum(x, 0)",
    "segment_reduce": "{namespace}.segment_reduce(x, offsets)",
    "example_norms": "{namespace}.example_norms([x])",
    "clipped_sum": "{namespace}.clipped_sum([x], 1.0)[0]",
    "pad_to_multiple": "{namespace}.pad_to_multiple(offsets)[0]",
    "add_noise_": "{namespace}.add_noise_(x, 1.0)",
}
# Each call has its own input and its result is kept, so that TorchScript cannot eliminate any.
LOOP_TEMPLATE = """
def loop(inputs: List[Tensor], offsets: Tensor):
    results = []
    for x in inputs:
        {statement}
    return results
"""


def time_loops(
    calls: dict[str, str], namespace: str, *, scripted: bool = False
) -> dict[str, float]:
    inputs, offsets = list(torch.randn(CALLS_PER_ROUND, 8, 4)), torch.tensor([0, 3, 8])
    loops = {}
    for name, call in calls.items():
        statement = call if name.endswith("_") else f"results.append({call})"
        source = LOOP_TEMPLATE.format(statement=statement.format(namespace=namespace))
        scope = {"torch": torch, "torchlot": torchlot, "List": list, "Tensor": torch.Tensor}
        exec(source, scope)
        loop = torch.jit.CompilationUnit(source).loop if scripted else scope["loop"]
        loops[name] = functools.partial(loop, inputs, offsets)
    times = time_interleaved(loops, seconds=1.5, warmup_count=5)
    return {name: seconds / CALLS_PER_ROUND for name, seconds in times.items()}


def time_cpp_calls() -> dict[str, float]:
    build_directory = BENCHMARK_DIRECTORY.parent / "build/calls"
    options = [
        "-G",
        "Ninja",
        "-DCMAKE_BUILD_TYPE=Release",
        f"-DCMAKE_PREFIX_PATH={torchlot.cmake_prefix_path}",
    ]
    for arguments in (
        ["-S", BENCHMARK_DIRECTORY / "calls", "-B", build_directory, *options],
        ["--build", build_directory],
    ):
        subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.DEVNULL)
    lines = subprocess.check_output([build_directory / "calls"], text=True).splitlines()
    return {name: float(seconds) for name, seconds in map(str.split, lines)}


def print_call_table() -> None:
    callers = {
        "`torchlot.NAME`": time_loops(CALLS, "torchlot"),
        "`torch.ops`": time_loops(
            CALLS | {"sum": "torch.ops.aten.sum(x, [0])"}, "torch.ops.torchlot"
        ),
        "TorchScript": time_loops(CALLS, "torch.ops.torchlot", scripted=True),
        "C++": time_cpp_calls(),
    }
    print_table(
        "A call on 8 x 4 floats, and its ratio to torch's sum called in the same way",
        ["Operator", *callers],
        (
            [
                f"`{name}`",
                *(f"{t[name] * 1e6:.2f} µs, {t[name] / t['sum']:.2f}" for t in callers.values()),
            ]
            for name in CALLS
        ),
    )


def print_recompilation_table() -> None:
    def measure_row(batch_size: int, multiple: int) -> list[str]:
        torch.compiler.reset()
        counter = CompileCounter()
        compiled = torch.compile(lambda x, mask: x * mask, backend=counter, dynamic=False)
        sampler = torchlot.PoissonSampler(60_000, batch_size, steps=1000, seed=0)
        loader = torchlot.DataLoader(
            TensorDataset(torch.ones(60_000)), sampler, padding_multiple=multiple
        )
        real_sizes = [int(compiled(x, mask).sum()) for (x,), mask, _ in loader]
        padded_row_count = sum(-(-size // multiple) * multiple for size in real_sizes)
        return [
            *map(str, (batch_size, multiple, max(real_sizes), counter.frame_count)),
            f"{padded_row_count / sum(real_sizes) - 1:.1%}",
        ]

    with torch._dynamo.config.patch(recompile_limit=1000, accumulated_recompile_limit=1000):
        print_table(
            "Compilations with static shapes, over 1,000 Poisson batches",
            [
                "Expected batch",
                "`padding_multiple`",
                "Largest batch",
                "Compilations",
                "Padding over real rows",
            ],
            (
                measure_row(batch_size, multiple)
                for batch_size in (256, 2048)
                for multiple in (1, 32)
            ),
        )


def print_compiled_model_table() -> None:
    def measure_row(name: str) -> list[str]:
        workload = WORKLOADS[name]
        data = TensorDataset(*workload.create_data(BATCHES_PER_DATASET * workload.batch_size))

        def create_step(convert):
            return create_private_step(
                workload._replace(create_model=lambda: convert(workload.create_model())), data
            )

        steps = {
            "plain": create_step(lambda model: model),
            "scripted": create_step(script),
            "compiled": create_step(torch.compile),
        }
        times = time_interleaved(steps, seconds=12, calls_per_round=4)
        return [
            name,
            format_duration(times["plain"]),
            *(f"{times[k] / times['plain']:.2f}" for k in ("scripted", "compiled")),
        ]

    print_table(
        "A private step, over that with the plain model",
        ["Workload", "Plain model", "Scripted", "Compiled"],
        map(measure_row, ("mlp", "small-cnn")),
    )


def print_import_time() -> None:
    program = "import timeit, torch; print(timeit.timeit('import torchlot', number=1))"
    times = [float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(5)]
    print(f"\nImporting torchlot after torch: {format_duration(statistics.median(times))}")


BENCHMARKS = {
    "calls": print_call_table,
    "recompiles": print_recompilation_table,
    "compiled-models": print_compiled_model_table,
    "import": print_import_time,
}


def print_report(names: list[str]) -> None:
    for name in names:
        BENCHMARKS[name]()
