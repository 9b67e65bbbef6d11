"""Check the installation, the devices and the network. Under srun or torchrun, checks every rank."""

import argparse

from megatron_grpo.cli.doctor.checks import examine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--timeout", type=float, default=120, help="seconds to wait for other ranks (default: 120)")


def run(arguments: argparse.Namespace) -> None:
    examine(arguments.timeout)
