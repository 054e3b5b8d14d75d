# libfabric, Open MPI and NCCL's plugin, from AWS's installer. It runs before finish.sh, which clears up after apt.
# EFA_ARCHIVE, its EFA_SHA256 and the EFA_FLAGS of its version come from the lock. One command a line.
set -euf
echo "$EFA_SHA256  $EFA_ARCHIVE" | sha256sum --check --quiet
export DEBIAN_FRONTEND=noninteractive
apt-get update -qq -o APT::Update::Error-Mode=any
mkdir /tmp/efa
tar -xzf "$EFA_ARCHIVE" -C /tmp/efa --no-same-owner
# The kernel module and the memlock limit are the node's business, and a build machine has no device to verify.
(cd /tmp/efa/aws-efa-installer && ./efa_installer.sh -y --skip-kmod --skip-limit-conf --no-verify $EFA_FLAGS >&2)
rm -rf /tmp/efa
# The plugin's folder and name have changed between releases. NCCL opens libnccl-net.so.
PLUGIN=$(find /opt/amazon/ofi-nccl -name libnccl-net-ofi.so -o -name libnccl-net.so 2>/dev/null | sort | head -n 1)
[ -n "$PLUGIN" ] || { echo "This EFA installer put no NCCL plugin into /opt/amazon/ofi-nccl. Change efa or base." >&2; exit 64; }
mkdir -p /opt/amazon/ofi-nccl/lib
[ -e /opt/amazon/ofi-nccl/lib/libnccl-net.so ] || ln -s "$PLUGIN" /opt/amazon/ofi-nccl/lib/libnccl-net.so
ldconfig
