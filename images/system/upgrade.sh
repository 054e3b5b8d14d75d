# Brings the base's own packages up to date, after debian.sh. One command a line.
# NVIDIA's packages decide which drivers an image runs on, so they stay. So do those that matrix.toml holds to a version.
STAYING="$(dpkg-query -W -f '${Package} ${source:Package} ${Maintainer}\n' | grep -i nvidia | cut -d' ' -f1) $(printf '%s\n' $PACKAGES | sed -n 's/=.*//p')"
# AWS's installer brings the rdma-core that its libfabric was built for.
[ ! -d /opt/amazon/efa ] || STAYING="$STAYING src:rdma-core"
# Unlike a hold, this priority also keeps out what is not installed, so no new dependency brings cuda-compat back.
printf 'Package: %s\nPin: version *\nPin-Priority: -1\n\n' '/^(lib)?(cuda|cudnn|nccl)|nvidia/' $STAYING >/tmp/preferences
printf 'Package: *\nPin: release o=NVIDIA\nPin-Priority: -1\n\n' >>/tmp/preferences
[ ! -f /etc/apt/preferences ] || cat /etc/apt/preferences >>/tmp/preferences
# Ubuntu's phased updates would otherwise depend on the machine that builds.
apt-get upgrade -y -qq --with-new-pkgs --no-install-recommends -o Dir::Etc::Preferences=/tmp/preferences -o APT::Get::Always-Include-Phased-Updates=true -o Dpkg::Options::=--force-confold
rm /tmp/preferences
