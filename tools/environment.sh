# Sourced by the scripts beside it, from the root of the checkout.
#
# `use_environment [EXTRAS [REQUIREMENT...]]` puts a virtual environment with this package first on
# PATH, making or updating it if need be. EXTRAS is as for pip, such as "[dev]". The environment is
# .venv, or $ENZYME_VENV. $PYTHON chooses the interpreter that makes it.

# Prints a Python that is at least 3.$1 and that we support. pyenv's need not be on PATH.
find_python() {
  local oldest=${1:-11} candidate
  for candidate in ${PYTHON:+"$PYTHON"} python3 python3.13 python3.12 python3.11 \
      "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1{3,2,1}*/bin/python; do
    if "$candidate" -c "import sys; sys.exit(not (3, $oldest) <= sys.version_info < (3, 14))" \
        2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "error: a Python from 3.$oldest to 3.13 is needed; set PYTHON to one" >&2
  return 1
}

use_environment() {
  local extras=${1:-} venv=${ENZYME_VENV:-$PWD/.venv} python
  if [ ! -x "$venv/bin/pip" ]; then
    python=$(find_python) || return
    echo "Making a virtual environment in $venv" >&2
    "$python" -m venv "$venv" || return
  fi
  venv=$(cd "$venv" && pwd)
  local stamp="$venv/installed$extras.txt" wanted="$PWD $(cksum <pyproject.toml)${2:+ ${*:2}}"
  if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing enzyme-mlir$extras" "${@:2}" >&2
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
      --editable ".$extras" "${@:2}" >&2 || return
    echo "$wanted" >"$stamp"
  fi
  export PATH="$venv/bin:$PATH"
}
