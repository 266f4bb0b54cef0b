# Sourced by the scripts beside it. `install TARGET` makes $VENV, and installs when pyproject.toml,
# the C++ code or the target has changed. PYTHON and VENV choose another interpreter and folder.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=${VENV:-$ROOT/.venv}

sources() {
  cat "$ROOT/pyproject.toml" "$ROOT/setup.py" "$ROOT"/core/engine/native/*.{cc,h}
}

stamp() {
  echo "$VENV/installed-$(echo "$*" | cksum | cut -d' ' -f1)"
}

is_installed() {
  sources | cmp -s - "$(stamp "$@")"
}

install() {
  is_installed "$@" && return
  [ -x "$VENV/bin/pip" ] || "${PYTHON:-python3}" -m venv "$VENV"
  echo "Installing into $VENV" >&2
  "$VENV/bin/pip" install --quiet --editable "$@" >&2
  sources > "$(stamp "$@")"
}
