"""The model against the host's own ld.so and ldconfig, run in a container on seeded layouts."""

import io
import posixpath
import random
import struct
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from builder.engine.docker.containers import container
from builder.engine.docker.images import load_image
from builder.loader.abi import abi_of
from builder.loader.contents import read_contents
from builder.loader.ldconfig import ldconfig
from builder.loader.process import Process, Surroundings
from tests.support.layers import Folder, Hardlink, Symlink, image_of
from tests.support.libraries import gcc, library

LAYOUTS = 400
SYSTEM = "/lib/x86_64-linux-gnu"
GLIBC = ["/lib64/ld-linux-x86-64.so.2", f"{SYSTEM}/libc.so.6", "/sbin/ldconfig"]
FOLDERS = ["/opt/a", "/opt/b", "/opt/b/sub", "/opt/c", "/work", "/work/near", SYSTEM, "/usr/lib"]
# The same folders by other names, and one that does not exist.
SPELLINGS = [*FOLDERS, "/opt/link", "/opt/link/../sub", "/opt/a/", "/opt/none"]
NAMES = ["libp.so.1", "libq.so.1", "libr.so.2", "libs.so.1"]
NEEDED, SONAME, RPATH, RUNPATH, FLAGS_1, IGNORED = 1, 14, 15, 29, 0x6FFFFFFB, 21
NODEFLIB = 0x800
SLOTS = [f"slot{number}".ljust(120, "_") for number in range(6)]
PROBE = Path(__file__).with_name("probe.c").read_text()
OPENER = "void *dlopen(const char *, int); void *open_from_here(const char *name) { return dlopen(name, 2); }"


@cache
def template(source, *flags):
    """A binary with spare dynamic entries, since compiling thousands of variants would take minutes."""
    spare = {f"{number}.so": library(slot) for number, slot in enumerate(SLOTS)}
    content = gcc(source, "-Wl,--no-as-needed,-z,noseparate-code", *spare, *flags, files=spare)
    return content, ELFFile(io.BytesIO(content)).get_section_by_name(".dynamic")["sh_offset"]


def variant(base, entries):
    content, dynamic = bytearray(base[0]), base[1]
    for number, slot in enumerate(SLOTS):
        tag, value = entries[number] if number < len(entries) else (IGNORED, 0)
        struct.pack_into("<Q", content, dynamic + 16 * number, tag)
        if isinstance(value, int):
            struct.pack_into("<Q", content, dynamic + 16 * number + 8, value)
        else:
            start = content.index(slot.encode())
            content[start : start + len(value) + 1] = value.encode() + b"\0"
    return bytes(content)


def search_paths(rng, extra=()):
    tags = rng.choices([[], [RPATH], [RUNPATH], [RPATH, RUNPATH]], [3, 4, 3, 1])[0]
    return [(tag, ":".join(rng.sample([*SPELLINGS, *extra], rng.randint(1, 3)))) for tag in tags]


def random_library(rng, name):
    entries = [(NEEDED, other) for other in NAMES[NAMES.index(name) + 1 :] if rng.random() < 0.45][:2]
    entries += [(SONAME, name)] * (rng.random() < 0.9) + [(FLAGS_1, NODEFLIB)] * (rng.random() < 0.05)
    entries += search_paths(rng, ["$ORIGIN", "${ORIGIN}/../a", "$ORIGIN/sub", "$ORIGIN/..", "/$LIB"])
    content = variant(template(OPENER, "-shared", "-fPIC", "-nostdlib"), entries)
    for_arm = content[:18] + struct.pack("<H", 183) + content[20:]
    return rng.choices([content, for_arm, b"not a library" * 9], [40, 2, 1])[0]


def random_layout(rng):
    files = {folder: Folder() for folder in [*FOLDERS, "/etc"]} | {"/opt/link": Symlink("b/sub")}
    for name in NAMES:
        for folder in rng.sample(FOLDERS, rng.randint(3, 6)):
            versions = rng.sample(["9.0", "10.0", "535.104.05", "550.54.15"], rng.choice([0, 1, 1, 2]))
            files |= {f"{folder}/{name}.{version}": random_library(rng, name) for version in versions}
            if not versions:
                files[f"{folder}/{name}"] = random_library(rng, name)
            elif rng.random() < 0.7:
                files[f"{folder}/{name}"] = Symlink(f"{name}.{rng.choice(versions)}")
    for conf in rng.sample(["00-compat", "Z", "cuda", "x86_64-linux-gnu", "zzz", ".hidden"], rng.randint(1, 4)):
        lines = [rng.choice(["{}", "  {} # a comment", "#{}"]).format(path) for path in rng.sample(SPELLINGS, 2)]
        files[f"/etc/ld.so.conf.d/{conf}{rng.choice(['.conf'] * 5 + ['.conf.bak'])}"] = "\n".join(lines)
    lines = [rng.choice(["include /etc/ld.so.conf.d/*.conf", "include ld.so.conf.d/*.conf"]), rng.choice(SPELLINGS)]
    files["/etc/ld.so.conf"] = "\n".join(rng.sample(lines, 2)) + "\n"
    files["/probe"] = variant(template(PROBE), search_paths(rng) if rng.random() < 0.3 else [])
    env = {}
    if rng.random() < 0.6:
        env["LD_LIBRARY_PATH"] = rng.choice(":::;").join(rng.sample([*SPELLINGS, "", "near"], rng.randint(1, 3)))
    preloads = [*NAMES[2:], f"/opt/a/{NAMES[-1]}", "libnone.so"]
    if rng.random() < 0.15:
        env["LD_PRELOAD"] = rng.choice(": ").join(rng.sample(preloads, 2))
    if rng.random() < 0.05:
        files["/etc/ld.so.preload"] = rng.choice(preloads) + "\n"
    first = rng.choice([NAMES[0], NAMES[0], NAMES[1], f"/opt/link/{NAMES[0]}"])
    return files, env, first, rng.choice(NAMES[1:]), rng.random() < 0.85


def predict(files, env, first, second, runs_ldconfig):
    """Whether it fails, and the libraries in the process at the end."""
    platform, cached = abi_of(files, "amd64"), {}
    if runs_ldconfig:
        configured = ldconfig(files, platform)
        files, cached = configured.files, configured.cache
    process = Process(Surroundings(files, platform, env, cached, "/work"))
    if any(not failure.name.startswith("ld-linux") for failure in process.start("/probe").failures):
        return files, True, []
    caller = None
    for name in (first, second):
        before = process.libraries
        opened = process.dlopen(name, caller)
        if opened.failures:
            return files, True, before
        caller = opened.scope[0]
    return files, False, process.libraries


def generated(files, paths):
    return [files.real_path(posixpath.join("/work", path)) for path in paths if posixpath.basename(path) in NAMES]


@pytest.mark.engine
def test_the_model_loads_what_glibc_loads(engine, tmp_path):
    glibc = {path: Path(path).read_bytes() for path in GLIBC}
    layouts = [random_layout(random.Random(seed)) for seed in range(LAYOUTS)]
    everything = glibc | {"/enter": gcc(PROBE, "-DENTER"), "/bin/sh": Path("/bin/dash").read_bytes()}
    script = []
    for seed, (files, env, first, second, runs_ldconfig) in enumerate(layouts):
        root = f"/layouts/{seed}"
        everything |= {root + path: content for path, content in files.items()}
        everything |= {root + path: Hardlink(path) for path in GLIBC}
        script += [f"/enter {root} -- /sbin/ldconfig"] * runs_ldconfig
        variables = " ".join(f"'{name}={value}'" for name, value in env.items())
        script.append(f"/enter {root} {variables} -- /probe {first} {second} || echo failed: to start; echo ---")
    everything["/script"] = "\n".join(script)
    image_id = load_image(engine, image_of(tmp_path / "all", everything))
    with container(engine, image_id, ["/bin/sh", "/script"]) as running:
        *outputs, _ = running.run(120).stdout.split("---\n")

    steps = Counter()
    for seed, (output, (layer, *settings)) in enumerate(zip(outputs, layouts, strict=True)):
        image = image_of(tmp_path / "one", {GLIBC[1]: library("libc.so.6")}, layer, compression="plain")
        files, fails, libraries = predict(read_contents(image).files, *settings)
        predicted = (fails, generated(files, [found.path for found in libraries]))
        real = [line for line in output.splitlines() if not line.startswith("failed")]
        assert predicted == ("failed" in output, generated(files, real)), f"layout {seed}: {output}"
        steps.update([fails, *(found.via.partition(" of ")[0] for found in libraries if found.name in NAMES)])
    # The layouts must exercise every step of the search, and both outcomes.
    assert len(steps) == 10, steps
    assert min(steps.values()) >= 10, steps
