#!/usr/bin/env bash
# Installs the last commit from an sdist, a wheel and a git URL, each by a plain `pip install` into
# an environment of its own, and runs the demo there. That is three builds, so ccache helps.
#
# The environments reuse the packages of $PYTHON, so torch is not downloaded again.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
cd "$temporary_directory"
unset PYTHONPATH
# pip builds in directories with random names, which must not affect the ccache keys.
export TMPDIR=$temporary_directory CCACHE_BASEDIR=$temporary_directory CCACHE_NOHASHDIR=1

get_site_packages() { "$1" -c "import sysconfig; print(sysconfig.get_path('purelib'))"; }

mkdir shared_packages
find "$(get_site_packages "$PYTHON")" -mindepth 1 -maxdepth 1 ! -iname '*torchlot*' -exec ln -s {} shared_packages \;
torch_version=$("$PYTHON" -c "import torch; print(torch.__version__)")

create_environment() {
  "$PYTHON" -m venv "$1"
  echo "$temporary_directory/shared_packages" > "$(get_site_packages "$1/bin/python")/shared_packages.pth"
}

check_install() {
  local name=$1 source=$2
  echo "== $name"
  create_environment "$name"
  "$name/bin/pip" install --quiet --no-cache-dir "$source"
  "$name/bin/python" - "$temporary_directory/$name" "$torch_version" << 'PYTHON'
import importlib.metadata, pathlib, sys
import torch, torchlot

package, version = pathlib.Path(torchlot.__file__).parent, sys.argv[2]
assert package.is_relative_to(sys.argv[1]), package
assert torch.__version__ == (package / "torch_version.txt").read_text().strip() == version
assert f"torch=={'.'.join(version.split('.')[:2])}.*" in importlib.metadata.requires("torchlot")
assert (package / "py.typed").exists() and (package / "_C.pyi").exists()
PYTHON
  "$name/bin/python" -m torchlot demo
}

git clone --quiet "$checkout" source
create_environment tools
tools/bin/pip install --quiet build "setuptools>=77"
# With isolation, this tool cannot see the installed torch, and would download another.
tools/bin/python -m build --quiet --no-isolation --skip-dependency-check --sdist --outdir dist source
tools/bin/pip wheel --quiet --no-deps --wheel-dir dist ./source

check_install sdist dist/*.tar.gz
check_install wheel dist/*.whl
check_install git "git+file://$checkout"

echo "== find_package, in the wheel"
cmake -S source/examples/cpp -B example -G Ninja --log-level=WARNING \
  -DCMAKE_PREFIX_PATH="$(wheel/bin/python -c 'import torchlot; print(torchlot.cmake_prefix_path)')"
cmake --build example --target train
example/train 0.897

echo "== with no torch installed, the build requires it"
"$PYTHON" -m venv bare
bare/bin/pip install --quiet "setuptools>=77"
(cd source && ../bare/bin/python -c "
from setuptools.build_meta import get_requires_for_build_wheel as requirements
assert requirements() == ['torch>=2.11']")
echo "all passed"
