"""Keep a base image's own builds while other packages are installed. Its files go beside this script.

keep_base.py record PACKAGE...      note these, which must be there, and write pip constraints for them
keep_base.py requirements PACKAGE   print what a package needs, apart from torch's family
keep_base.py check MODULE...        fail if a noted package was replaced, or one of these does not import
"""

import hashlib
import importlib.metadata
import json
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

RECORD = Path(__file__).with_name("record.json")
CONSTRAINTS = Path(__file__).with_name("constraints.txt")
# Each is built against one torch. They are kept where the base has them, and not installed where it does not.
COMPANIONS = ("torchvision", "torchaudio", "torchcodec", "triton", "pytorch-triton", "flash-attn")


def identity(package: str) -> list[str] | None:
    """A package's version, and a digest of its list of files with their hashes. None if it is not installed."""
    try:
        found = importlib.metadata.distribution(package)
    except importlib.metadata.PackageNotFoundError:
        return None

    file_list = found.read_text("RECORD") or ""
    return [found.version, hashlib.sha256(file_list.encode()).hexdigest()]


def record(*packages: str) -> list[str]:
    """Note these packages and torch's companions as they are now. Returns the faults."""
    kept = {}
    for package in (*packages, *COMPANIONS):
        found = identity(package)
        if found is not None:
            kept[package] = found

    RECORD.write_text(json.dumps(kept))
    CONSTRAINTS.write_text("".join(f"{package}=={version}\n" for package, (version, _) in kept.items()))
    return [f"the base image has no {package}" for package in packages if package not in kept]


def requirements(package: str) -> list[str]:
    """Print the package's requirements, without its extras' and without torch's family. There are no faults."""
    for line in importlib.metadata.requires(package) or []:
        name = re.split(r"[^\w.-]", line)[0].lower()
        if name not in ("torch", *COMPANIONS) and "extra ==" not in line:
            print(line)
    return []


def check(*modules: str) -> list[str]:
    """Returns a fault for each noted package that was replaced, and for each module that does not import."""
    faults = []
    for package, noted in json.loads(RECORD.read_text()).items():
        if identity(package) != noted:
            faults.append(f"{package} {noted[0]} was replaced")

    # The first module is imported before each. It should be torch, as extensions link to its libraries.
    for module in modules:
        if subprocess.run([sys.executable, "-c", f"import {modules[0]}, {module}"]).returncode:
            faults.append(f"{module} does not import")
    return faults


def main() -> None:
    actions: dict[str, Callable[..., list[str]]] = {"record": record, "requirements": requirements, "check": check}
    action, *names = sys.argv[1:]
    faults = actions[action](*names)
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
