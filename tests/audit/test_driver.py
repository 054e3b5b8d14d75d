"""Which libcuda loads, and whether it works on the node."""

import pytest

from builder.rules.spellings import LAUNCHERS
from tests.support.layers import Symlink, whiteout
from tests.support.libraries import libcuda, library
from tests.support.training_images import LIB, compat_files, cuda_base, stock_requirement, torch_wheels

COMPAT = "/usr/local/cuda/compat"
ON_PATH = {"LD_LIBRARY_PATH": f"{COMPAT}:/usr/local/nvidia/lib64"}
STUBS = "/usr/local/cuda-12.2/lib64/stubs"


def cuda_13():
    return {"torch": torch_wheels("2.14.1", "13.0"), "env": {"NVIDIA_REQUIRE_CUDA": None}}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_healthy_image_is_clean(audit, launcher):
    result = audit(launcher=launcher)
    assert result.is_clean, result.findings
    assert (result.loads["libcuda.so.1"].origin, result.loads["libcuda.so.1"].version) == ("node", "550.127.05")


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_older_compat_on_the_library_path_gives_803(audit, launcher):
    result = audit(cuda_base(), env=ON_PATH, launcher=launcher)
    assert list(result.errors) == ["cuda-compat"]
    assert "803" in result.errors["cuda-compat"]
    load = result.loads["libcuda.so.1"]
    assert (load.path, load.why) == (
        "/usr/local/cuda-12.2/compat/libcuda.so.535.104.05",
        "found through LD_LIBRARY_PATH",
    )
    assert result.audit.stack.compat.version == "535.104.05"


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_compat_that_loses_the_lookup_is_no_error(audit, launcher):
    result = audit(cuda_base(), launcher=launcher)
    assert result.is_clean, result.findings
    assert result.audit.stack.compat is None


def test_compat_that_a_later_layer_deleted_is_no_error(audit):
    assert audit(cuda_base(), whiteout("/usr/local/cuda-12.2/compat"), env=ON_PATH).is_clean


def test_the_nodes_folder_ahead_on_the_library_path_wins(audit):
    assert audit(cuda_base(), env={"LD_LIBRARY_PATH": f"{LIB}:{COMPAT}"}).is_clean


@pytest.mark.parametrize(("conf", "wins"), [("00-compat", True), ("cuda-compat", True), ("zzz-compat", False)])
def test_the_conf_file_that_sorts_first_wins(audit, conf, wins):
    result = audit(cuda_base(), {f"/etc/ld.so.conf.d/{conf}.conf": COMPAT})
    assert ("cuda-compat" in result.errors) == wins
    assert (f"{conf}.conf" in result.loads["libcuda.so.1"].why) == wins


@pytest.mark.parametrize("launcher", ["docker", "enroot"])
def test_compat_that_the_launcher_switches_on_gives_804_on_geforce(audit, launcher):
    result = audit(cuda_base("12.8", "570.124.06"), gpu="RTX 3090", launcher=launcher)
    assert "804" in result.errors["cuda-compat"]
    assert "switched on by the launcher" in result.errors["cuda-compat"]
    assert result.audit.stack.compat is None


@pytest.mark.parametrize(
    ("facts", "driver", "origin"),
    [
        ({"toolkit": "1.17.3"}, "550.127.05", "cuda-compat"),
        ({"toolkit": "1.17.4"}, "570.86.15", "node"),
        ({"toolkit": "1.19.1"}, "550.127.05", "cuda-compat"),
        ({"toolkit": "1.20.0"}, "550.127.05", "node"),
        ({"toolkit": "1.20.0"}, "570.86.15", "cuda-compat"),
        ({"toolkit": "1.20.0", "docker": "28.3.1"}, "550.127.05", "cuda-compat"),
        ({"toolkit": "1.20.0", "docker": "28.3.1"}, "595.30", "node"),
        ({"toolkit": "1.17.6", "docker": "28.3.1"}, "570.86.15", "node"),
        ({"toolkit": "1.19.1"}, "595.30", "node"),
        ({"toolkit": "1.20.0"}, "595.30", "cuda-compat"),
        ({"toolkit": "1.20.0"}, "595.58.03", "node"),
        ({"toolkit": "1.20.0", "launcher": "enroot"}, "550.127.05", "cuda-compat"),
        ({"launcher": "enroot"}, "610.43.02", "node"),
        ({"launcher": "apptainer"}, "570.86.15", "node"),
    ],
)
def test_each_launcher_makes_its_own_choice(audit, facts, driver, origin):
    result = audit(cuda_base("13.2", "595.45.04", [535, 570, 580, 590, 595]), driver=driver, **facts)
    assert result.loads["libcuda.so.1"].origin == origin
    # The note does not list branch 550.
    assert ("cuda-compat" in result.errors) == (origin == "cuda-compat" and driver.startswith("550"))


def test_warns_when_only_an_older_toolkit_would_fail(audit):
    result = audit(cuda_base("13.2", "595.45.04", [535, 570]))
    assert not result.errors
    assert "toolkit before 1.20" in result.warnings["cuda-compat"]


def test_the_note_overrules_the_tables(audit):
    assert "cuda-compat" in audit(cuda_base("12.8", "570.124.06", [535]), env=ON_PATH).errors
    assert audit(cuda_base("12.8", "570.124.06"), env=ON_PATH).is_clean


def test_an_unconfirmed_list_of_branches_only_warns(audit):
    result = audit(cuda_base("12.5", "555.42.06"), env=ON_PATH)
    assert not result.errors
    assert "not known to accept" in result.warnings["cuda-compat"]


def test_apptainer_goes_by_the_images_own_cache(audit, tmp_path, tool):
    root = tmp_path / "root"
    (root / "etc").mkdir(parents=True)
    (root / COMPAT[1:]).mkdir(parents=True)
    (root / COMPAT[1:] / "libcuda.so.535.104.05").write_bytes(libcuda("535.104.05"))
    tool("/sbin/ldconfig", "-r", root, COMPAT)
    layers = cuda_base(), {"/etc/ld.so.cache": (root / "etc/ld.so.cache").read_bytes()}
    assert "cuda-compat" in audit(*layers, env={"LD_LIBRARY_PATH": None}, launcher="apptainer").errors
    assert not audit(*layers, launcher="apptainer").errors
    assert not audit(*layers, env={"LD_LIBRARY_PATH": None}, launcher="docker").errors


def test_a_driver_that_is_too_old(audit):
    assert "needs driver 580" in audit(**cuda_13()).errors["driver-too-old"]


def test_compat_that_works_lifts_an_old_driver(audit):
    result = audit(cuda_base("13.0", "580.95.05"), **cuda_13())
    assert result.is_clean, result.findings
    assert result.loads["libcuda.so.1"].version == "580.95.05"


def test_compat_that_is_itself_too_old(audit):
    assert "too old for CUDA 13.0" in audit(cuda_base("12.8", "570.124.06"), **cuda_13()).errors["driver-too-old"]


def test_minor_version_compatibility_is_a_note(audit):
    result = audit(driver="535.183.01")
    assert result.is_clean
    assert "PTX JIT" in result.notes["ptx-unsupported"]


def test_ngcs_compat_hangs_on_its_start_up_script(audit):
    ngc = compat_files(f"{COMPAT}/lib.real", "580.95.05")
    env = {"LD_LIBRARY_PATH": f"{COMPAT}/lib", "_CUDA_COMPAT_PATH": COMPAT, "NVIDIA_REQUIRE_CUDA": None}
    torch = cuda_13()["torch"]
    assert audit(ngc, env=env, torch=torch, driver="595.45.04").is_clean
    assert "start-up script" in audit(ngc, env=env, torch=torch, launcher="kubernetes").warnings["driver-too-old"]
    assert "start-up script" in audit(ngc, env=env, torch=torch, launcher="enroot").errors["driver-too-old"]


def test_an_image_without_torch_is_judged_by_its_toolkit(audit):
    result = audit(torch={}, env={"CUDA_VERSION": "13.0.1"})
    assert "driver-too-old" in result.errors
    assert "no-torch" in result.notes
    assert result.audit.stack is None


def test_a_stub_on_the_library_path_fails_everywhere(audit):
    stub = {f"{STUBS}/libcuda.so": library("libcuda.so.1")}
    assert audit(stub, env={"LIBRARY_PATH": STUBS}).is_clean
    assert [found.rule for found in audit(stub, env={"LD_LIBRARY_PATH": STUBS}).audit.everywhere] == ["stub-libcuda"]


def test_ldconfig_gives_a_stub_the_drivers_name(audit):
    result = audit({f"{STUBS}/libcuda.so": library("libcuda.so.1"), "/etc/ld.so.conf.d/stubs.conf": STUBS})
    assert result.loads["libcuda.so.1"].origin == "stub"
    assert "stub-libcuda" in result.errors


def test_a_copied_stub_is_recognised(audit):
    assert (
        "stub-libcuda"
        in audit(
            {"/usr/local/lib/libcuda.so.1": library("libcuda.so.1")}, env={"LD_LIBRARY_PATH": "/usr/local/lib"}
        ).errors
    )


@pytest.mark.parametrize(("driver", "fails"), [("550.127.05", True), ("610.43", False), ("615.65.02", False)])
def test_a_driver_installed_in_the_image_fails_where_it_wins(audit, driver, fails):
    installed = {
        f"{LIB}/libcuda.so.610.43": libcuda("610.43", [580], "13.3"),
        f"{LIB}/libnvidia-ml.so.610.43": library("libnvidia-ml.so.1", needs=["libc.so.6"]),
        f"{LIB}/libnvidia-ml.so.1": Symlink("libnvidia-ml.so.610.43"),
    }
    result = audit(installed, driver=driver)
    assert list(result.errors) == ["driver-libs-in-image"] * fails
    assert "libnvidia-ml.so.610.43" in result.warnings["driver-libs-in-image"]


def test_the_empty_files_that_docker_commit_leaves(audit):
    leftovers = {f"{LIB}/libcuda.so.535.104.05": b"", f"{LIB}/libcuda.so.1": Symlink("libcuda.so.535.104.05")}
    assert audit(leftovers).is_clean
    assert (
        "cannot be loaded"
        in audit(leftovers, env={"LD_LIBRARY_PATH": LIB}, launcher="apptainer").errors["driver-libs-in-image"]
    )


@pytest.mark.parametrize(
    ("facts", "env", "severity"),
    [
        ({}, {}, "error"),
        ({"toolkit": "1.17.8"}, {}, "error"),
        ({"toolkit": "1.18.0"}, {}, "error"),
        ({"toolkit": "1.18.0", "docker": "29.1.5"}, {}, "error"),
        ({"toolkit": "1.18.0", "docker": "29.2.0"}, {}, "warning"),
        ({"toolkit": "1.17.8", "docker": "29.2.0"}, {}, "error"),
        ({"toolkit": "1.18.0", "launcher": "kubernetes"}, {}, "warning"),
        ({"toolkit": "1.18.0", "launcher": "enroot"}, {}, "error"),
        ({"launcher": "apptainer"}, {}, None),
        ({"gpu": "A10G"}, {}, None),
        ({"gpu": "sm_86"}, {}, "warning"),
        ({"driver": "570.86.15"}, {}, None),
        ({}, {"NVIDIA_DISABLE_REQUIRE": "true"}, None),
        ({}, {"NVIDIA_DISABLE_REQUIRE": "false"}, "error"),
        ({"launcher": "enroot"}, {"NVIDIA_DISABLE_REQUIRE": "false"}, None),
        ({}, {"NVIDIA_REQUIRE_CUDA": "", "CUDA_VERSION": "12.8.1"}, "error"),
        ({"launcher": "enroot"}, {"NVIDIA_REQUIRE_CUDA": "", "CUDA_VERSION": "12.8.1"}, None),
        ({}, {"NVIDIA_REQUIRE_CUDA": "cuda>=12.0", "NVIDIA_REQUIRE_ARCH": "arch>=9.0"}, "error"),
        ({}, {"NVIDIA_REQUIRE_CUDA": "kernel>=5"}, "error"),
    ],
)
def test_a_requirement_that_refuses_a_good_node(audit, facts, env, severity):
    env = {"NVIDIA_REQUIRE_CUDA": stock_requirement("12.8", 535, 550)} | env
    result = audit(torch=torch_wheels(cuda="12.8"), env=env, **{"gpu": "RTX 3090"} | facts)
    assert [found.severity for found in result.findings if found.rule == "require-cuda"] == [severity] * bool(severity)


def test_a_requirement_that_admits_a_bad_node(audit):
    torch = cuda_13()["torch"]
    result = audit(torch=torch, env={"NVIDIA_REQUIRE_CUDA": stock_requirement("13.0", 535, 550)})
    assert "admits driver 550.127.05" in result.warnings["require-cuda"]
    rightly_refused = audit(torch=torch, env={"NVIDIA_REQUIRE_CUDA": "cuda>=13.0"})
    assert [found.rule for found in rightly_refused.findings] == ["driver-too-old"]


def test_a_stock_base_on_geforce_is_refused_before_its_compat_can_fail(audit):
    env = {"NVIDIA_REQUIRE_CUDA": stock_requirement("12.8", 535, 550)}
    result = audit(cuda_base("12.8", "570.124.06"), torch=torch_wheels(cuda="12.8"), env=env, gpu="RTX 3090")
    assert set(result.errors) == {"require-cuda", "cuda-compat"}


def test_compat_in_the_loaders_cache_says_which_nodes_are_spared(audit):
    conf = {"/etc/ld.so.conf.d/00-cuda-compat.conf": "/usr/local/cuda/compat\n"}
    assert "as GKE does, is spared" in audit(cuda_base(), conf).errors["cuda-compat"]
    assert "GKE" not in audit(cuda_base(), conf, env={"LD_LIBRARY_PATH": None}).errors["cuda-compat"]


def test_capabilities_without_compute_are_an_error_where_docker_takes_the_legacy_hook(audit):
    facts = {"env": {"NVIDIA_DRIVER_CAPABILITIES": "utility"}, "toolkit": "1.19.1"}
    assert "gpu-not-injected" in audit(docker="28.3.1", **facts).errors
    assert "gpu-not-injected" in audit(docker="29.2.0", **facts).warnings
