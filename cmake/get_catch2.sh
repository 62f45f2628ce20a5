#!/usr/bin/env bash
# Unpacks the distribution's Catch2 into the given directory, without root. Without
# apt, Catch2.cmake finds an installed Catch2 or fetches one.
set -euo pipefail

mkdir -p "$(dirname "$1")"
if ! command -v apt-get > /dev/null; then
  mkdir -p "$1"
  exit 0
fi

temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
chmod 777 "$temporary_directory"
mkdir -p "$temporary_directory/lists/partial" "$temporary_directory/cache"
options=(-qq -o "Dir::State::Lists=$temporary_directory/lists" -o "Dir::Cache=$temporary_directory/cache")

apt-get "${options[@]}" update
# Catch2 3 keeps its files in libcatch2-dev, and Catch2 2 in catch2.
(cd "$temporary_directory" && apt-get "${options[@]}" download '?or(?exact-name(catch2), ?exact-name(libcatch2-dev))')
for package in "$temporary_directory"/*.deb; do
  dpkg-deb --extract "$package" "$1"
done
