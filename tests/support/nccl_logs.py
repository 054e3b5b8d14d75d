"""NCCL's lines about its network. No such hardware made them."""

# Written from the format strings of NCCL and aws-ofi-nccl.
EFA_LOG = """
n1:7:7 [0] NCCL INFO NET/OFI Selected provider is efa, fabric is efa-direct (found 32 nics)
n1:7:7 [0] NCCL INFO Using network Libfabric
n1:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM
n1:7:9 [0] NCCL INFO Channel 00/0 : 15[7] -> 0[0] [receive] via NET/Libfabric/0/GDRDMA
"""
OLD_EFA_LOG = """
n1:7:7 [0] NCCL INFO NET/OFI Selected Provider is efa (found 4 nics)
n1:7:7 [0] NCCL INFO Using network AWS Libfabric
n1:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 8[0] [send] via NET/AWS Libfabric/0/GDRDMA
"""
SOCKET_LOG = """
n1:7:7 [0] NCCL INFO NET/Plugin: Loaded net plugin Libfabric (v10)
n1:7:7 [0] NCCL INFO Using network Socket
n1:7:9 [0] NCCL INFO Channel 00 : 0[0] -> 1[1] via SHM/direct/direct
n1:7:9 [0] NCCL INFO Channel 00/0 : 3[1] -> 0[0] [receive] via NET/Socket/0
"""


def log_of(*lines):
    return "".join(f"n1:7:7 [0] NCCL INFO {line}\n" for line in lines)


def using(*adapters):
    listed = "".join(f" [{number}]{adapter}" for number, adapter in enumerate(adapters))
    return f"NET/IB : Using{listed} [RO]; OOB eth0:10.0.0.7<0>"


def over(network):
    return f"Using network {network}", f"Channel 00/0 : 0[0] -> 8[0] [send] via NET/{network}/0"


# These two mislead. NCCL 2.30 prints the first before it loads libibverbs.so.1, and the second lists no adapter.
FIRST_TRY = "Count not open libibverbs.so"
USING_NOTHING = using()

IB_LOG = log_of(FIRST_TRY, using("mlx5_0:1/IB", "mlx5_1:1/IB"), *over("IB"))
NO_DEVICE_LOG = log_of(FIRST_TRY, "NET/IB : No device found.", USING_NOTHING, *over("Socket"))
NO_LIBRARY_LOG = log_of(FIRST_TRY, "Count not open libibverbs.so.1", *over("Socket"))
OLD_NO_LIBRARY_LOG = log_of("Failed to open libibverbs.so[.1]", *over("Socket"))
