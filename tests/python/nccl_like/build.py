"""Compiles the backend once for each torch and each version of its source. It does not import torch."""

import hashlib
import subprocess
from pathlib import Path

from instep.launch import _cache
from instep.launch._compiler import find_compiler
from instep.launch._folders import cache_folder
from instep.launch._torch import find_torch


def library():
    torch, here = find_torch(), Path(__file__).parent
    digest = hashlib.sha256(repr((torch.version, str(torch.folder))).encode())
    for source in sorted([*here.glob("*pp"), Path(__file__)]):
        digest.update(source.read_bytes())
    entry = cache_folder() / f"nccl_like-{digest.hexdigest()[:16]}"
    built = entry / "libnccl_like.so"
    with _cache.locked(entry, lambda: None):
        if not built.exists():
            with _cache.workshop_for(entry) as workshop:
                (made := workshop / "made").mkdir()
                flags = ["-std=c++20", "-DNDEBUG", "-shared", "-fPIC", "-pthread", "-isystem", torch.include]
                links = ["-L", torch.lib, "-ltorch_cpu", "-lc10"]
                sources = [
                    "-include",
                    here / "gpu.cpp",
                    here / "backend.cpp",
                ]  # torch's headers are read once
                command = [*find_compiler(workshop), *flags, *sources, *links]
                subprocess.run([*command, "-o", made / built.name], check=True, timeout=900)
                _cache.publish(made, entry)
    return built


if __name__ == "__main__":
    library()
