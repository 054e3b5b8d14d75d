# The system layer on a Debian or Ubuntu base. PYTHON (such as 3.11) and PACKAGES come from matrix.toml.
# One command a line: the generated Dockerfiles join them into a single RUN.
set -euf
command -v apt-get >/dev/null || { echo "The base has no apt-get. It must be Debian or Ubuntu." >&2; exit 64; }
export DEBIAN_FRONTEND=noninteractive
apt-get update -qq -o APT::Update::Error-Mode=any
# python:* images bring their own interpreter, headers included.
if [ -x "/usr/local/bin/python$PYTHON" ]; then FROM_APT=""; else FROM_APT="python$PYTHON-dev python$PYTHON-venv"; fi
apt-get install --simulate -qq $FROM_APT >/dev/null 2>&1 || { echo "The base has no Python $PYTHON. Change python or base." >&2; exit 64; }
apt-get install --simulate -qq $PACKAGES >/dev/null || { echo "apt cannot install: $PACKAGES" >&2; exit 64; }
# Triton and torch.compile call a compiler at run time.
apt-get install -y -qq --no-install-recommends ca-certificates gcc g++ libc6-dev $FROM_APT $PACKAGES
