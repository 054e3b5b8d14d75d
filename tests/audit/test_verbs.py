"""What InfiniBand and RoCE need of an image."""

import pytest

from tests.support.libraries import library
from tests.support.training_images import LIB, verbs

DRIVER = "/etc/libibverbs.d/mlx5.driver"


def without(path):
    return {name: content for name, content in verbs().items() if name != path}


@pytest.mark.parametrize(
    ("files", "env", "message"),
    [
        (dict, {}, "does not find libibverbs.so.1"),
        (lambda: without(DRIVER), {}, "names the provider mlx5"),
        (lambda: verbs() | {DRIVER: "# driver mlx5\n"}, {}, "names the provider mlx5"),
        (lambda: without(f"{LIB}/libmlx5.so.1"), {}, "does not find its provider libmlx5-rdmav34.so"),
        (lambda: verbs(provider_interface=25), {}, "does not find its provider libmlx5-rdmav34.so"),
        (lambda: verbs() | {f"{LIB}/libmlx5.so.1": library("libmlx5.so.1", needs=["libnl-3.so.200"])}, {}, "libnl"),
        (verbs, {"NCCL_IB_DISABLE": "1"}, "NCCL_IB_DISABLE=1 keeps NCCL off RoCE"),
        (lambda: verbs() | {"/etc/nccl.conf": "NCCL_NET=Socket\n"}, {}, "in /etc/nccl.conf keeps NCCL off RoCE"),
    ],
)
def test_a_fall_back_to_sockets_is_an_error_only_on_such_a_node(audit, files, env, message):
    assert message in audit(files(), env=env, verbs="roce").errors["ib-fallback"]
    assert audit(files(), env=env).is_clean


def test_each_way_in_which_the_library_finds_its_provider(audit):
    assert audit(verbs(), verbs="infiniband").is_clean
    assert audit(without(DRIVER), env={"RDMAV_DRIVERS": "rxe:mlx5"}, verbs="infiniband").is_clean
    moved = {path.replace(LIB, "/opt/rdma/lib").replace("/etc", "/opt/rdma/etc"): it for path, it in verbs().items()}
    assert audit(moved, env={"LD_LIBRARY_PATH": "/opt/rdma/lib"}, verbs="infiniband").is_clean
    assert audit(moved, env={"NCCL_IBVERBS_LIB": "/opt/rdma/lib/libibverbs.so.1"}, verbs="infiniband").is_clean
