from dataclasses import asdict

from fastbev.cli.options import JsonOption, print_json
from fastbev.ops.install import backends, include_path, library_path


def info(as_json: JsonOption = False) -> None:
    """Say which back ends this install has, and why one is missing."""
    found = backends()
    paths = {"library": str(library_path()), "include": str(include_path())}
    if as_json:
        print_json(asdict(found) | paths)
        return
    lines = [
        ("fastbev", found.version),
        ("cpu", f"{found.cpu_kernels} kernels, {found.cpu_threads} threads"),
    ]
    if found.cuda_architectures:
        lines.append(("cuda", f"compiled for {found.cuda_architectures}"))
    if found.cuda_problem:
        lines.append(("cuda", f"unavailable: {found.cuda_problem}"))
    for index, gpu in enumerate(found.cuda_devices):
        size = f"{gpu.memory_bytes / 2**30:.0f} GiB, {gpu.l2_bytes / 2**20:.0f} MiB of L2"
        kind = f"sm_{gpu.compute_capability}, {gpu.multiprocessors} multiprocessors"
        lines.append((f"cuda:{index}", f"{gpu.name}, {kind}, {size}"))
    for label, text in [*lines, *paths.items()]:
        print(f"{label:<9}{text}")
