# shellcheck shell=bash
# Finds or installs the servers that tests and benchmarks run. Source it from the project's root.

missing=()

# tools: prints the rows of tools.txt.
tools() {
  grep --invert-match '^#' scripts/tools.txt
}

# conda_install PREFIX PROGRAM PACKAGE: succeeds if PREFIX has PROGRAM, from conda-forge's PACKAGE
# if need be.
conda_install() {
  local prefix=$1 program=$2 package=$3 installer
  [ -x "$prefix/bin/$program" ] && return
  for installer in micromamba mamba conda; do
    command -v "$installer" >/dev/null || continue
    echo "Installing $package into .tools/ with $installer" >&2
    rm -rf "$prefix"
    "$installer" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$package" >&2 && break
  done
  [ -x "$prefix/bin/$program" ]
}

# provide PROGRAM PACKAGE: puts PROGRAM on PATH, from conda-forge's PACKAGE if need be, or else
# adds it to `missing`.
provide() {
  local program=$1 package=$2
  local prefix="$PWD/.tools/$package"
  command -v "$program" >/dev/null && return

  if conda_install "$prefix" "$program" "$package"; then
    # Last, so that the package's own copies of common tools hide nothing.
    export PATH="$PATH:$prefix/bin"
  else
    missing+=("$program")
  fi
}

# provide_mongodb SERIES: puts mongod-SERIES and mongos-SERIES on PATH, as in mongod-8.0, or else
# adds the first to `missing`.
provide_mongodb() {
  local series=$1 program
  local prefix="$PWD/.tools/mongodb-$series"
  command -v "mongod-$series" >/dev/null && return

  if conda_install "$prefix" mongod "mongodb=$series"; then
    mkdir -p "$prefix/named"
    for program in mongod mongos; do
      ln -sf "../bin/$program" "$prefix/named/$program-$series"
    done
    export PATH="$PATH:$prefix/named"
  else
    missing+=("mongod-$series")
  fi
}

# pip_install REQUIREMENT: installs a package from PyPI into the virtual environment .tools/python.
pip_install() {
  local venv="$PWD/.tools/python"
  [ -x "$venv/bin/pip" ] || python3 -m venv "$venv" || return
  echo "Installing $1 into .tools/ with pip" >&2
  "$venv/bin/pip" install --quiet --disable-pip-version-check --only-binary :all: "$1" >&2
}

# provide_python_tool PROGRAM REQUIREMENT: puts PROGRAM on PATH, from PyPI if need be, or else adds
# it to `missing`.
provide_python_tool() {
  local programs="$PWD/.tools/python/bin"
  command -v "$1" >/dev/null && return

  if [ -x "$programs/$1" ] || pip_install "$2"; then
    export PATH="$PATH:$programs"
  else
    missing+=("$1")
  fi
}

# provide_python_with MODULE REQUIREMENT: puts MODULE-python, a Python that has that module, on PATH,
# or else adds it to `missing`.
provide_python_with() {
  local venv="$PWD/.tools/python" program=$1-python
  command -v "$program" >/dev/null && return

  if "$venv/bin/python" -c "import $1" 2>/dev/null || pip_install "$2"; then
    # A link would lose the virtual environment.
    mkdir -p "$venv/wrapper"
    printf '#!/bin/sh\nexec "%s" "$@"\n' "$venv/bin/python" >"$venv/wrapper/$program"
    chmod +x "$venv/wrapper/$program"
    export PATH="$PATH:$venv/wrapper"
  else
    missing+=("$program")
  fi
}

# provide_all: provides each program of tools.txt, but for those that only the system can install.
provide_all() {
  local program source package
  # Debian keeps `nft` here, off an ordinary user's PATH.
  export PATH="$PATH:/usr/sbin"
  while read -r -u 3 program source package; do
    case $source:$program in
      conda:mongod-*) provide_mongodb "${program#mongod-}" ;;
      conda:*) provide "$program" "$package" ;;
      pip:*-python) provide_python_with "${program%-python}" "$package" ;;
      pip:*) provide_python_tool "$program" "$package" ;;
      *) command -v "$program" >/dev/null || missing+=("$program") ;;
    esac
  done 3< <(tools)
}

# install_command PROGRAM: prints the command that installs it for scripts/test, from the project's root.
install_command() {
  local source package
  read -r _ source package < <(tools | grep "^$1 ") || return
  case $source in
    conda) echo "micromamba create --yes --prefix .tools/${package/=/-} --override-channels --channel conda-forge $package" ;;
    pip) echo "python3 -m venv .tools/python && .tools/python/bin/pip install '$package'" ;;
    debian) echo "sudo apt-get install $package" ;;
  esac
}
