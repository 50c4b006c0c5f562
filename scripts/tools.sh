# shellcheck shell=bash
# Finds or installs the servers that tests and benchmarks run. Source it from the project's root.

missing=()

# provide PROGRAM PACKAGE: puts PROGRAM on PATH, from conda-forge's PACKAGE if need be, or else
# adds it to `missing`.
provide() {
  local program=$1 package=$2 installer
  local prefix="$PWD/.tools/$package"
  command -v "$program" >/dev/null && return

  if [ ! -x "$prefix/bin/$program" ]; then
    for installer in micromamba mamba conda; do
      command -v "$installer" >/dev/null || continue
      echo "Installing $package into .tools/ with $installer" >&2
      rm -rf "$prefix"
      "$installer" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$package" >&2 && break
    done
  fi

  if [ -x "$prefix/bin/$program" ]; then
    # Last, so that the package's own copies of common tools hide nothing.
    export PATH="$PATH:$prefix/bin"
  else
    missing+=("$program")
  fi
}
