"""Whether each installed package has its files, its libraries and its compiler."""

import datetime

import pytest

from builder.matrix.config import Waiver
from tests.support.layers import Symlink, whiteout
from tests.support.libraries import library
from tests.support.training_images import LIB, SITE, wheel

MODULE = "cpython-311-x86_64-linux-gnu.so"
OPENCV = {"cv2/cv2.abi3.so": library(needs=["libGL.so.1"])}


def codec():
    variants = {
        f"codec/libcodec_{part}{number}.so": library(needs=["libc10.so", f"libavcodec.so.{54 + number}"])
        for part in ("core", "ops")
        for number in (4, 5, 6)
    }
    return wheel("codec", "1", {**variants, "codec/libcodec_image.so": library(needs=["libc10.so"])})


def answers(result):
    return [(found.severity, found.rule, found.package) for found in result.findings]


@pytest.mark.parametrize(
    ("path", "severity"),
    [
        ("ops/_C.so", "error"),
        (f"ops/_fast.{MODULE}", "error"),
        ("ops/layers.py", "error"),
        ("ops/vocabulary.json", "warning"),
        ("ops/libops_cuda11.so", "warning"),
        ("ops/docs/client.py", "warning"),
        ("build_backend.py", "warning"),
        ("ops/include/ops.h", None),
        ("ops/libops.a", None),
        ("ops/tests/helpers.py", None),
        ("ops/docs/index.html", None),
        ("ops/layers.pyi", None),
    ],
)
def test_a_recorded_file_that_is_gone(audit, path, severity):
    files = {path: library() if path.endswith(".so") else "", "ops/libops_cuda12.so": library()}
    result = audit(wheel("ops", "1", files), whiteout(f"{SITE}/{path}"))
    assert answers(result) == ([(severity, "missing-file", "ops")] if severity else [])
    assert all(path in found.message for found in result.findings)


def test_tritons_own_header_is_not_like_other_headers(audit):
    header = "triton/backends/nvidia/include/cuda.h"
    result = audit(wheel("triton", "3.2.0", {header: ""}), whiteout(f"{SITE}/{header}"))
    assert answers(result) == [("warning", "jit-toolchain", "triton")]


def test_records_that_need_not_match_the_files(audit):
    package, gone = wheel("ops", "1", {"ops/layers.py": ""}), whiteout(f"{SITE}/ops/layers.py")
    assert audit(package, gone, {f"{SITE}/ops/layers.pyc": ""}).is_clean
    assert audit(package, gone, {f"{SITE}/ops-1.dist-info/INSTALLER": "conda\n"}).is_clean
    assert audit(package, gone, wheel("ops", "2", {"ops/blocks.py": ""})).is_clean
    assert audit(package, {"/opt/ops/layers.py": "", f"{SITE}/ops": Symlink("/opt/ops")}).is_clean


def test_a_library_that_the_loader_misses_is_reported_once(audit):
    assert answers(audit(whiteout(f"{SITE}/nvidia/nccl"))) == [("error", "missing-library", None)]


def test_a_part_of_cudnn_is_missed_whatever_the_record_says(audit):
    shim = library("libcudnn.so.9", runpath="$ORIGIN", strings=["libcudnn_graph.so", "libcudnn_adv.so"])
    layer = {f"{SITE}/nvidia/cuda/lib/libcudnn.so.9": shim}
    assert "opens libcudnn_adv.so.9 by name" in audit(layer).errors["missing-library"]
    assert audit(layer, {f"{SITE}/nvidia/cuda/lib/libcudnn_adv.so.9": library("libcudnn_adv.so.9")}).is_clean


def test_an_nvrtc_that_only_opens_late(audit):
    layer = {f"{SITE}/torch/lib/libcaffe2_nvrtc.so": library(needs=["libnvrtc.so.12"])}
    assert "opens libnvrtc.so.12 by name" in audit(layer).errors["missing-library"]
    nvrtc = {"nvidia/nvrtc/libnvrtc.so.12": library("libnvrtc.so.12", strings=["libnvrtc-builtins.so.12.4"])}
    assert "libnvrtc-builtins.so.12.4" in audit(layer, wheel("nvrtc", "12.4", nvrtc)).errors["missing-library"]


def test_a_package_whose_only_module_lacks_a_library(audit):
    result = audit(wheel("opencv-python", "4", OPENCV))
    assert answers(result) == [("error", "missing-library", "opencv-python")]
    assert "libgl1" in result.findings[0].fix
    assert audit(wheel("opencv-python", "4", OPENCV), {f"{LIB}/libGL.so.1": library("libGL.so.1")}).is_clean
    opened_by_ctypes = wheel("boost", "4", {"boost/lib/lib_boost.so": library(needs=["libgomp.so.1"])})
    assert "libgomp.so.1" in audit(opened_by_ctypes).errors["missing-library"]


def test_variants_that_are_tried_in_turn(audit):
    assert "None of its 3 variants loads" in audit(codec()).errors["missing-library"]
    assert audit(codec(), {f"{LIB}/libavcodec.so.59": library("libavcodec.so.59")}).is_clean


@pytest.mark.parametrize(
    ("requirement", "asked", "severity"),
    [
        ("Codec>=1", "server", "warning"),
        ("codec; extra == 'video'", "server[video]", "warning"),
        ("codec; extra == 'video'", "server", "error"),
    ],
)
def test_a_package_that_only_came_with_another_does_not_block(audit, requirement, asked, severity):
    result = audit(codec(), wheel("server", "1", {}, [requirement]), wheel("trainer", "1", {}, [asked]))
    assert answers(result) == [(severity, "missing-library", "codec")]


def test_a_library_in_an_unrelated_wheel_does_not_count(audit):
    ffmpeg = {"other/libavcodec.so.59": library("libavcodec.so.59")}
    assert "None of its 3 variants" in audit(codec(), wheel("other", "1", ffmpeg)).errors["missing-library"]
    assert audit(codec(), wheel("codec-ffmpeg", "1", ffmpeg)).is_clean


@pytest.mark.parametrize(("release", "errors"), [("25", []), ("26", ["extension-abi"])])
def test_a_variant_that_is_named_for_another_torch_is_never_loaded(audit, release, errors):
    addon = library(imports=["_ZN3c104goneEv"], needs=["libc10.so"])
    assert list(audit(wheel("addon", "1", {f"addon/libaddon_torch{release}-cuda.so": addon})).errors) == errors


def test_an_optional_module_is_a_note(audit):
    files = {f"jit/_core.{MODULE}": library(), f"jit/tbbpool.{MODULE}": library(needs=["libtbb.so.12"])}
    assert answers(audit(wheel("jit", "1", files))) == [("info", "missing-library", "jit")]


def test_optional_parts_for_torch_or_cuda_do_not_block(audit):
    def severity(part, requires=()):
        package = wheel("points", "1", {f"points/_core.{MODULE}": library(), "points/ops.so": part}, requires)
        return [found.severity for found in audit(package).findings]

    for_another_torch = library(imports=["_ZN3c104goneEv"], needs=["libc10.so"])
    assert severity(for_another_torch) == ["warning"]
    assert severity(for_another_torch, requires=["torch"]) == ["error"]
    assert severity(library(needs=["libcudart.so.11.0"])) == ["warning"]
    assert severity(library(needs=["libcutensor.so.2"])) == ["info"]


def test_a_newer_libstdcxx_is_not_blamed_on_torch(audit):
    old, new = (library("libstdc++.so.6", defines=["_Znwm"], version=f"GLIBCXX_3.4.{number}") for number in (28, 32))
    package = wheel("fast", "1", {f"fast/_core.{MODULE}": library(imports=["_Znwm"], needs=[new])})
    (found,) = audit(package, {f"{LIB}/libstdc++.so.6": old}).findings
    assert (found.rule, found.fix) == ("extension-abi", "Use a newer base, or wheels that are built for this one.")
    copies = {f"{LIB}/libstdc++.so.6": new, "/opt/conda/lib/libstdc++.so.6": old}
    message = audit(package, copies, env={"LD_LIBRARY_PATH": "/opt/conda/lib"}).errors["lib-shadowing"]
    assert f"in front of {LIB}/libstdc++.so.6" in message


def test_an_undefined_symbol_names_the_library_that_loads_in_front(audit):
    module = library(imports=["new_call"], needs=["libhelp.so.1"], runpath="$ORIGIN")
    package = wheel(
        "fast", "1", {f"fast/_core.{MODULE}": module, "fast.libs/libhelp.so.1": library(defines=["new_call"])}
    )
    assert audit(package).is_clean
    result = audit(package, {"/opt/old/libhelp.so.1": library("libhelp.so.1")}, env={"LD_LIBRARY_PATH": "/opt/old"})
    assert "/opt/old/libhelp.so.1 (found through LD_LIBRARY_PATH) lacks: new_call" in result.errors["lib-shadowing"]


def toolkit(version="12.4"):
    root = f"/usr/local/cuda-{version}"
    files = [f"{root}/bin/nvcc", f"{root}/include/cuda_runtime.h", "/usr/bin/g++"]
    return {"/usr/local/cuda": Symlink(root), **dict.fromkeys(files, "")}


@pytest.mark.parametrize(
    ("name", "version", "severity"),
    [("deepspeed", "0.16.0", "error"), ("deepspeed", "0.19.8", "warning"), ("flashinfer-python", "0.7.3", "error")],
)
def test_a_package_that_compiles_needs_nvcc(audit, name, version, severity):
    assert answers(audit(wheel(name, version, {}))) == [(severity, "jit-toolchain", name)]
    assert audit(wheel(name, version, {}), toolkit()).is_clean


def test_an_nvcc_that_is_there_and_cannot_be_used(audit):
    def problem(*layers, **env):
        return audit(wheel("flashinfer-python", "0.7.3", {}), *layers, env=env).errors["jit-toolchain"]

    assert "is of CUDA 11.8" in problem(toolkit("11.8"))
    assert "not at /usr/local/cuda" in problem(toolkit(), CUDA_HOME="/opt/cuda")
    assert "cuda_runtime.h" in problem(toolkit(), whiteout("/usr/local/cuda-12.4/include"))
    assert "C++ compiler" in problem(toolkit(), whiteout("/usr/bin/g++"))
    wheels = wheel("nvidia-cuda-nvcc", "12.9.1", {"nvidia/cu/bin/nvcc": ""}) | wheel("nvidia-cuda-runtime", "12.4", {})
    assert "does not match the headers" in problem(wheels, CUDA_HOME=f"{SITE}/nvidia/cu")


def test_flashinfer_can_do_without_nvcc(audit):
    flashinfer = wheel("flashinfer-python", "0.7.3", {})
    assert audit(flashinfer, wheel("flashinfer-jit-cache", "0.7.3", {})).is_clean
    assert not audit(flashinfer, wheel("vllm", "0.34", {}, ["flashinfer-python==0.7.3"])).errors


def test_a_waiver_can_name_a_package_and_covers_warnings(audit):
    layers = codec(), wheel("opencv-python", "4", OPENCV), wheel("server", "1", {}, ["codec"])

    def waived(package):
        waiver = Waiver(rule="missing-library", package=package, reason="unused", expires=datetime.date.max)
        return {found.package: found.severity for found in audit(*layers, waivers=[waiver]).findings}

    assert waived("OpenCV_Python") == {"opencv-python": "info", "codec": "warning"}
    assert waived("codec") == {"opencv-python": "error", "codec": "info"}
