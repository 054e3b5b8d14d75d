# The libraries through which NCCL uses InfiniBand and RoCE, after debian.sh. One command a line.
# libibverbs1 only recommends its providers, and sees no adapter without them.
# A base or AWS's installer may have brought its own build of both, which is not replaced here.
apt-get install -y -qq --no-install-recommends --no-upgrade libibverbs1 ibverbs-providers
