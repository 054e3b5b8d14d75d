# Defines the check of a PACKAGE>=VERSION in matrix.toml. One command a line.
installed() { dpkg-query -W -f '${Version}\n' "$1" 2>/dev/null | head -n 1; }
# People leave out the epoch, and 1:2.0 would then pass for any version at all.
comparable() { case "$2" in *:*) installed "$1";; *) installed "$1" | sed 's/^[0-9]*://';; esac; }
at_least() { dpkg --compare-versions "$(comparable "$1" "$2")" ge "$2" || { echo "apt asks for $1>=$2, and the newest that the base's apt sources offer is '$(installed "$1")'." >&2; exit 64; }; }
