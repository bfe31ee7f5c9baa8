"""Compiles the guard and the store server against the user's torch, once."""

import hashlib
import os
import re
import sysconfig
import time
from importlib.util import find_spec
from pathlib import Path

from instep.launch import _cache
from instep.launch._compiler import CompileError, find_compiler, run_together
from instep.launch._folders import cache_folder
from instep.launch._messages import LaunchError, say
from instep.launch._plan import Guard
from instep.launch._torch import Torch, find_torch, require_headers

_FLAGS = ("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fno-plt", "-fvisibility=hidden", "-pthread")


def ensure_guard() -> Guard:
    """A warm cache is only read, and needs neither a compiler nor torch's headers."""
    torch, package = find_torch(), _find_package()
    entry = cache_folder() / _key(torch, package)
    guard = _guard_in(entry)
    if _exists(guard):
        return guard
    require_headers(torch)
    try:
        with _cache.locked(entry, lambda: say("waiting for another instep that is compiling the guard")):
            if not _exists(guard):
                _build(torch, package, entry)
    except OSError as error:
        raise LaunchError(
            f"cannot build the guard in {entry.parent}: {error.strerror}; "
            "set INSTEP_CACHE_DIR to a directory that you can write to"
        ) from None
    return guard


def guard_is_built() -> bool:
    return _exists(_guard_in(cache_folder() / _key(find_torch(), _find_package())))


def _guard_in(folder: Path) -> Guard:
    return Guard(library=folder / "libinstep_guard.so", store_server=folder / "instep-store")


def _exists(guard: Guard) -> bool:
    return os.path.isfile(guard.library) and os.path.isfile(guard.store_server)


def _find_package() -> Path:
    """The folder with the compiled core. In an editable install this file is elsewhere."""
    spec = find_spec("instep._core")
    if spec is None or spec.origin is None or not Path(spec.origin).with_name("_source").is_dir():
        raise LaunchError("instep's compiled core is missing; install instep again with pip")
    return Path(spec.origin).parent


def _key(torch: Torch, package: Path) -> str:
    facts = (torch.version, torch.git_version, str(torch.folder), sysconfig.get_config_var("SOABI"), _FLAGS)
    digest = hashlib.sha256(repr(facts).encode())
    source = package / "_source"
    for file in sorted(path for path in source.rglob("*") if path.is_file()):
        content = file.read_bytes()
        digest.update(f"\0{file.relative_to(source)}\0{len(content)}\0".encode() + content)
    version = re.sub(r"[^\w.+]", "_", torch.version)
    return f"torch-{version}-{digest.hexdigest()[:16]}"


def _build(torch: Torch, package: Path, entry: Path) -> None:
    log = entry.with_name(f"{entry.name}.log")
    with _cache.workshop_for(entry) as workshop:
        compiler = find_compiler(workshop)
        say(f"compiling the guard for torch {torch.version}; this happens once, and takes about a minute")
        started = time.monotonic()
        made = workshop / "made"
        made.mkdir()
        try:
            run_together(_commands(compiler, torch, package, workshop, _guard_in(made)), workshop)
        except CompileError as error:
            log.write_text(error.log)
            errors = "".join(f"\n  {line}" for line in error.first_errors)
            raise LaunchError(
                f"the guard did not compile against torch {torch.version}:{errors}\n"
                f"Try another compiler in CXX, or report this with the full log: {log}"
            ) from None
        if not _exists(_guard_in(made)):
            raise LaunchError(f"{compiler[0]} succeeded but wrote no file; name a C++ compiler in CXX")
        _cache.publish(made, entry)
    log.unlink(missing_ok=True)
    say(f"compiled the guard in {time.monotonic() - started:.0f} s")


def _commands(
    compiler: list[str], torch: Torch, package: Path, workshop: Path, into: Guard
) -> list[list[str]]:
    source = package / "_source"
    # One translation unit, because torch's headers cost 20 s in each.
    unity = workshop / "guard.cpp"
    parts = sorted((source / "instep/guard").glob("*.cpp"))
    unity.write_text("".join(f'#include "{part.relative_to(source)}"\n' for part in parts))

    common = [*compiler, *_FLAGS, "-I", source, "-isystem", torch.include]
    link_torch = ["-L", torch.lib, "-ltorch_cpu", "-lc10", "-Xlinker", "-rpath", "-Xlinker", torch.lib]
    # No rpath to the core: the rank has loaded it already, and must not get a second copy.
    library = ["-shared", unity, "-o", into.library, "-L", package, "-linstep"]
    # What torch's own libraries need is found through their rpaths, at run time.
    server = [source / "instep/guard/store/main.cpp", "-o", into.store_server, "-Wl,--allow-shlib-undefined"]
    return [[str(word) for word in (*common, *target, *link_torch)] for target in (library, server)]
