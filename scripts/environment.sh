# Sourced by the other scripts: makes .venv, installs streamq with the given extras, and puts it on PATH.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

use_environment() {
  local extras=$1 python stamp
  if [ ! -x .venv/bin/pip ]; then
    for python in ${PYTHON:-python3 python3.13 python3.12 python3.11} ""; do
      if [ -z "$python" ]; then
        echo "streamq needs Python 3.11 to 3.13. Install one, or set PYTHON to its path." >&2
        exit 2
      fi
      "$python" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null && break
    done
    "$python" -m venv .venv
  fi
  export PATH="$PWD/.venv/bin:$PATH" PYTHONPATH="$PWD/scripts:$PWD/tests"
  stamp=".venv/installed-$extras"
  if ! cmp -s pyproject.toml "$stamp"; then
    echo "Installing streamq${extras:+[$extras]} into .venv"
    pip install --quiet --editable ".${extras:+[$extras]}"
    if [[ $extras == *runtimes* ]]; then
      # Only its DeepSeek-V4 model is run, which needs none of its audio and server packages.
      pip install --quiet --no-deps mlx-vlm==0.8.6
    fi
    cp pyproject.toml "$stamp"
  fi
}
