# The end of the system layer: an empty virtual environment, and nothing left of apt's work. One command a line.
"python$PYTHON" -m venv --without-pip /opt/venv
apt-get clean
find /var/lib/apt/lists /var/log -type f -delete
rm -f /var/cache/ldconfig/aux-cache /var/cache/debconf/config.dat-old /var/cache/debconf/templates.dat-old /var/lib/dpkg/status-old
