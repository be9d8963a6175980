# Sourced by the other scripts: `ensure_environment EXTRAS` makes .venv and installs into it on first use.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
all_extras=test,deepspeed,huggingface,megatron,tensorboard,wandb,power,etcd

ensure_environment() {
    local stamp="$root/.venv/installed-${1:-base}"
    if [ ! "$stamp" -nt "$root/pyproject.toml" ]; then
        [ -x "$root/.venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
        echo "installing into $root/.venv ..." >&2
        # First and by itself, so that nothing else chooses the build of torch.
        "$root/.venv/bin/pip" install --quiet torch==2.13.0
        "$root/.venv/bin/pip" install --quiet --editable "$root${1:+[$1]}" torch==2.13.0
        touch "$stamp"
    fi
    export PATH="$root/.venv/bin:$PATH"
}
