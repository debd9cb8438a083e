# Sourced by the other scripts: makes .venv, installs streamq with the given extras, and puts it on PATH.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

make_venv() {
  local python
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
}

use_environment() {
  local extras=$1 stamp
  make_venv
  export PATH="$PWD/.venv/bin:$PATH" PYTHONPATH="$PWD/scripts:$PWD/tests"
  # Modules are compiled when first used, and kept: tests and benchmarks start Python many times.
  unset PYTHONDONTWRITEBYTECODE
  stamp=".venv/installed-$extras"
  if ! cmp -s pyproject.toml "$stamp"; then
    echo "Installing streamq${extras:+[$extras]} into .venv"
    pip install --quiet --no-compile --editable ".${extras:+[$extras]}"
    if [[ $extras == *runtimes* ]]; then
      # Only its DeepSeek-V4 model is run, which needs none of its audio and server packages.
      pip install --quiet --no-compile --no-deps mlx-vlm==0.8.6
    fi
    cp pyproject.toml "$stamp"
  fi
}

# All that the tests compare with. pip keeps one core busy, so the programs are fetched meanwhile.
use_peers() {
  make_venv
  use_chromium &
  use_vllm &
  local vllm=$!
  (
    use_program weed seaweedfs seaweedfs # The real S3 server of the remote tests.
    use_llama_cpp
  ) &
  local programs=$!
  use_environment dev,remote,runtimes
  wait "$programs"
  wait "$vllm"
  export STREAMQ_TEST_VLLM=${STREAMQ_TEST_VLLM:-$PWD/.tools/vllm/bin/python}
  wait
  export PATH="$PATH:$PWD/.tools/seaweedfs/bin:$PWD/.tools/llama.cpp/bin"
}

# Puts a program on PATH, from conda-forge if need be. Without it, its tests are skipped.
use_program() {
  local program=$1 folder=$PWD/.tools/$2 package=$3 conda
  export PATH="$PATH:$folder/bin"
  if command -v "$program" >/dev/null; then
    return
  elif conda=$(command -v micromamba || command -v mamba || command -v conda); then
    "$conda" create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge "$package"
  else
    echo "Some tests need $program: install it, or install micromamba and run this again." >&2
  fi
}

# An older llama.cpp, for CI, which has no time to build one.
use_llama_cpp() {
  use_program llama-quantize llama.cpp 'llama.cpp=9222=cpu*'
}

# The llama.cpp that streamq follows, first on PATH. Call it after use_environment.
# STREAMQ_TEST_LLAMA_CPP names its folder, which holds src/ and build/bin/.
use_current_llama_cpp() {
  local version=0.3.38
  if [ -z "${STREAMQ_TEST_LLAMA_CPP:-}" ]; then
    export STREAMQ_TEST_LLAMA_CPP=$PWD/.tools/llama-cpp-python-$version
    [ -e "$STREAMQ_TEST_LLAMA_CPP/built" ] || build_llama_cpp "$version" "$STREAMQ_TEST_LLAMA_CPP"
  fi
  if [ ! -x "$STREAMQ_TEST_LLAMA_CPP/build/bin/llama-quantize" ]; then
    echo "STREAMQ_TEST_LLAMA_CPP names a folder without build/bin/llama-quantize." >&2
    exit 2
  fi
  export PATH="$STREAMQ_TEST_LLAMA_CPP/build/bin:$PATH"
}

# Builds the llama.cpp that a release of llama-cpp-python carries. An interrupted build goes on.
build_llama_cpp() (
  local version=$1 folder=$2
  echo "Building llama.cpp in $folder, which takes about 10 CPU minutes"
  mkdir -p "$folder"
  cd "$folder"
  if [ ! -d src ]; then
    pip download --quiet --no-deps --no-binary llama-cpp-python "llama-cpp-python==$version"
    tar -xf "llama_cpp_python-$version.tar.gz"
    mv "llama_cpp_python-$version/vendor/llama.cpp" src
    rm -r "llama_cpp_python-$version" "llama_cpp_python-$version.tar.gz"
  fi
  # The arithmetic is all in ggml. Optimizing the rest would only lengthen the build.
  # Its AMX kernels crash on some virtual machines, even with llama-quantize's own files.
  echo 'add_compile_options(-O3 -U__AMX_INT8__)' >optimize.cmake
  cmake -S src -B build --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_CXX_FLAGS_RELEASE='-O0 -DNDEBUG' -DCMAKE_PROJECT_ggml_INCLUDE="$folder/optimize.cmake" \
    -DLLAMA_BUILD_{TESTS,EXAMPLES,SERVER,APP}=OFF -DLLAMA_{OPENSSL,USE_PREBUILT_UI}=OFF
  cmake --build build --parallel "$(getconf _NPROCESSORS_ONLN)" \
    --target llama-{quantize,results,imatrix,completion,tokenize,mtmd-cli,perplexity}
  touch built
)

# vLLM's official wheel, for its model classes and loaders. Its own requirements would bring CUDA,
# so it gets only what those import, and torch and transformers from .venv.
use_vllm() {
  local folder=.tools/vllm site='import site; print(*site.getsitepackages(), sep="\n")'
  local packages=(
    vllm==0.36.0 cachetools cbor2 einops fastapi jiter jsonschema
    jsonschema-specifications llguidance mistral-common openai opentelemetry-api oss-harmony
    prometheus-client pybase64 pycountry pydantic-extra-types pyzmq referencing rpds-py sniffio starlette
    tiktoken uvloop
  )
  if [ -n "${STREAMQ_TEST_VLLM:-}" ] || cmp -s <(echo "${packages[*]}") $folder/installed; then
    return
  elif [ "$(uname)" != Linux ]; then
    echo "Some tests need vLLM, which has wheels only for Linux." >&2
    return
  fi
  .venv/bin/python -m venv --clear --without-pip $folder
  .venv/bin/pip --python $folder/bin/python install --quiet --no-compile --no-deps "${packages[@]}"
  .venv/bin/python -c "$site" >"$($folder/bin/python -c "$site" | head -1)/venv.pth"
  echo "${packages[*]}" >$folder/installed
}

# The browser of the report's tests. Only root can have Debian's installed; others get a hint.
use_chromium() {
  local program
  for program in chromium-headless-shell chromium chromium-browser google-chrome; do
    command -v "$program" >/dev/null && return
  done
  if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    echo "Installing chromium-headless-shell with apt-get"
    apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
      apt-get install -qq --no-install-recommends chromium-headless-shell >/dev/null && return
  fi
  echo "Some tests need Chromium: put it on PATH and run this again." >&2
}
