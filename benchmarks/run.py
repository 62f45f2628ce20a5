"""Prints the benchmark tables: all of them, or those named on the command line."""

import argparse

import opacus
import torch

import components
import deployment
import launch_counts
import lifecycle
import mixtures
import segments
import steps

MODULES = (steps, launch_counts, components, mixtures, lifecycle, deployment, segments)


def main() -> None:
    all_names = [name for module in MODULES for name in module.BENCHMARKS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(all_names))
    names = parser.parse_args().names or all_names
    if unknown := set(names) - set(all_names):
        parser.error(f"unknown benchmarks {', '.join(unknown)}: choose from {', '.join(all_names)}")

    print(
        f"torch {torch.__version__}, Opacus {opacus.__version__}, "
        f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    )
    for module in MODULES:
        if selected := [name for name in names if name in module.BENCHMARKS]:
            module.print_report(selected)


if __name__ == "__main__":
    main()
