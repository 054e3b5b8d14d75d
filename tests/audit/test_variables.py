"""Values of CUDA's, torch's and NCCL's variables."""

import pytest

from tests.support.libraries import library
from tests.support.training_images import LIB, nccl_wheel, torch_wheels, verbs

ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (ALLOCATOR, "expandable_segments:true", "takes True or False"),
        (ALLOCATOR, "expandable_segments=True", "OPTION:VALUE"),
        (ALLOCATOR, "max_split_size_mb:64;garbage_collection_threshold:0.6", "between commas"),
        (ALLOCATOR, "expandable_segment:True", "Did you mean 'expandable_segments'?"),
        (ALLOCATOR, "backend:native,max_split_size_mb:16", "20 or more"),
        (ALLOCATOR, "garbage_collection_threshold:80", "between 0 and 1"),
        ("CUDA_VISIBLE_DEVICES", "all", "hides every GPU"),
        ("CUDA_VISIBLE_DEVICES", "", "hides every GPU"),
        ("TORCH_DISTRIBUTED_DEBUG", "1", "OFF, INFO or DETAIL"),
        ("TORCH_NCCL_BLOCKING_WAIT", "on", "torch refuses"),
        ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "true", "a number"),
        ("NCCL_ALGO", "Tree", "no way to run Broadcast, Reduce, AllGather, ReduceScatter."),
        ("NCCL_ALGO", "^ring", "no way to run Broadcast, Reduce."),
        ("NCCL_ALGO", "ring;allgather:tree", "no way to run AllGather."),
        ("NCCL_ALGO", "Ring, Tree", "' Tree' is none of"),
        ("NCCL_ALGO", "allreduce:tree;ring", "does not name a collective"),
        ("NCCL_ALGO", "all_reduce:tree", "'all_reduce' is none of"),
        ("NCCL_PROTO", "^LL,LL128,Simple", "no way to run"),
        ("NCCL_NET", "Libfabric", "no aws-ofi-nccl plugin"),
        ("NCCL_NET", "IB", "libibverbs.so.1"),
    ],
)
def test_a_value_that_cannot_work(audit, name, value, message):
    assert message in audit(env={name: value}).errors["bad-variable"]


@pytest.mark.parametrize(
    "env",
    [
        {ALLOCATOR: "expandable_segments:True, max_split_size_mb:512,", "CUDA_VISIBLE_DEVICES": "0,1"},
        {ALLOCATOR: "roundup_power2_divisions:[256:1,512:2,>:8],garbage_collection_threshold:.8"},
        {ALLOCATOR: "", "TORCH_DISTRIBUTED_DEBUG": "detail", "TORCH_NCCL_BLOCKING_WAIT": "True"},
        {"NCCL_ALGO": "allreduce:tree", "NCCL_PROTO": "simple", "NCCL_NET": "socket"},
        {"NCCL_ALGO": "Ring,Tree", "NCCL_PROTO": "^LL128;allreduce:LL128", "CUDA_LAUNCH_BLOCKING": "0"},
        {"NCCL_ALGO": "", "NCCL_SOCKET_IFNAME": "^docker,lo,veth", "GLOO_SOCKET_IFNAME": "ens5"},
    ],
)
def test_values_that_work(audit, env):
    assert audit(env=env).is_clean


@pytest.mark.parametrize("env", [{"CUDA_LAUNCH_BLOCKING": "1"}, {"NCCL_NET": "gIB"}, {"CUDA_DEVICE_ORDER": "PCI"}])
def test_values_that_may_work_only_warn(audit, env):
    result = audit(env=env)
    assert (list(result.errors), list(result.warnings)) == ([], ["bad-variable"])


def test_the_answer_follows_the_release(audit):
    assert audit(nccl_wheel("2.21.5"), env={"NCCL_ALGO": "Tree"}).errors.keys().isdisjoint(["bad-variable"])
    newer_name = {"PYTORCH_ALLOC_CONF": "expandable_segments:1"}
    assert audit(env=newer_name).is_clean
    assert "bad-variable" in audit(env=newer_name, torch=torch_wheels("2.10.0")).errors
    assert not audit(env={ALLOCATOR: "new_option:1"}, torch=torch_wheels("2.99.0")).errors


def test_nccl_reads_its_files_after_the_environment(audit):
    conf = {"/etc/nccl.conf": "# NCCL_PROTO=none\nNCCL_DEBUG=INFO\nNCCL_ALGO=Tree\n"}
    assert "NCCL_ALGO=Tree in /etc/nccl.conf" in audit(conf).errors["bad-variable"]
    assert audit(conf, env={"NCCL_ALGO": "Ring"}).is_clean
    assert audit(conf, {"/opt/site.conf": "NCCL_ALGO=Ring"}, env={"NCCL_CONF_FILE": "/opt/site.conf"}).is_clean


def test_a_network_that_is_there(audit):
    assert audit(verbs(), env={"NCCL_NET": "IB"}).is_clean
    assert "no network" in audit(verbs(), env={"NCCL_NET": "IB", "NCCL_IB_DISABLE": "1"}).errors["bad-variable"]
    plugin = {f"{LIB}/libnccl-net.so": library("libnccl-net.so", defines=["ncclNetPlugin_v10"])}
    assert audit(plugin, env={"NCCL_NET": "Libfabric"}).is_clean
    assert "keeps NCCL off EFA" in audit(plugin, env={"NCCL_NET": "Socket"}, efa=True).errors["efa-fallback"]
