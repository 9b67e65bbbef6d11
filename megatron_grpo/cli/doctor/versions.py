"""The versions of libraries that are installed, and those that this release is made for."""

import importlib.metadata


def installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def pinned(package: str) -> list[str]:
    needs = importlib.metadata.requires("megatron-grpo") if installed("megatron-grpo") else []
    pairs = (need.partition(";")[0].strip().partition("==") for need in needs or [])
    return [version for name, _, version in pairs if name == package]
