#!/usr/bin/env bash
# The runs behind each table and figure. Rerun a command to go on where it stopped.
#
#   bash reproduce.sh TARGET [--jobs N] [--seeds N] [--only ratt-soft] [--dry-run] [flags passed on to every run]
#
#   tables     both papers' tables and figures from the records in results/, with no training
#   smoke      every method and decoder against its stored losses, and both papers' reports on toy data
#   test       the tests, but for the long ones (flags go to pytest; -m "" runs all)
#   lite       the RATT paper's schedule on a quarter of MS-COCO, with no photos; checked against stored scores
#   coco       the RATT paper on MS-COCO, under our recipe and the authors'
#   flickr30k  the same on Flickr30k
#   scn        the SCN poster on MS-COCO
#   video      the SCN poster on Youtube2Text (needs --data)
#   beyond     our additions, on MS-COCO's five tasks and on ten, or on another --dataset
#   all        coco, scn, beyond and flickr30k; video too if MSVD names its folder
#   setup      only make the environment
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

grid() { "$python" "$here/ratt.py" grid --part --jobs 0 "$@"; }

# --run is repeated for each of --seeds; --once is not. Runs with equal settings are done once.
paper() {
    grid --kind paper \
        --run "--strategy ft" \
        --run "--strategy ewc" \
        --run "--strategy lwf" \
        --run "--strategy ratt --masks soft" \
        --run "--strategy ratt --masks hard" \
        --run "--strategy joint" \
        "$@"
}

soft="--strategy ratt --masks soft"
mask_ablation=(
    --once "$soft --mask-layers lstm"
    --once "$soft --mask-layers lstm+classifier"
    --once "$soft --mask-layers lstm+embedding"
)
authors_recipe=(
    --run "--recipe authors --strategy ft"
    --run "--recipe authors --strategy ewc"
    --run "--recipe authors --strategy lwf"
    --run "--recipe authors $soft"
)

lite() {
    paper --run "--strategy ratt+" --dataset coco --preset lite --encoder boxes \
        --images "$here/inputs/lite_images.txt" --stored "$here/inputs/scores.json" "$@"
}

coco() {
    paper --dataset coco "${authors_recipe[@]}" "${mask_ablation[@]}" \
        --once "$soft --s-max 50" --once "$soft --s-max 250" --once "$soft --s-max 400" --once "$soft --s-max 1000" \
        "$@"
}

flickr30k() {
    paper --dataset flickr30k "${authors_recipe[@]}" \
        --once "$soft --s-max 50" --once "$soft --s-max 400" --once "$soft --s-max 2000" --once "$soft --s-max 6000" \
        "$@"
}

poster() {
    grid --kind scn --preset scn --strategy ft --beam 5 \
        --run "--decoder lstm" \
        --run "--decoder lstm-t" \
        --run "--decoder lstm-rt" \
        --run "--decoder lstm-rt2" \
        --run "--decoder scn-rnn" \
        --run "--decoder scn-lstm-t" \
        --run "--decoder scn-lstm" \
        --ensemble "--decoder scn-lstm" \
        "$@"
}

scn() { poster --dataset coco --split karpathy "$@"; }

video() { poster --dataset msvd "$@"; }

beyond() {
    grid --kind beyond --dataset coco \
        --run "--strategy ft" \
        --run "--strategy replay" \
        --run "--strategy ratt" \
        --run "--strategy ratt+" \
        --run "--strategy joint" \
        "$@"
    local ten
    ten=$("$python" -c 'import shlex, sys; print(shlex.quote(sys.argv[1]))' "$here/inputs/ten_tasks.json")
    grid --kind beyond --needs "--dataset coco --split disjoint --from '' --order '' --tasks $ten" \
        --run "--strategy ft" \
        --run "--strategy ratt" \
        --run "--strategy ratt+" \
        "$@"
}

smoke() {
    local toy=(--dataset toy --preset toy --stored "$here/inputs/scores.json")
    paper "${toy[@]}" "$@"
    grid --kind scn --jobs 1 --split karpathy --strategy ft --beam 5 --epochs 3 \
        --run "--decoder lstm" \
        --run "--decoder scn-lstm" \
        "${toy[@]}" "$@"
}

# Flickr30k comes last, since it stops until its photos have been put in place.
all() {
    coco --shared "$@"
    scn "$@"
    beyond "$@"
    if [ -n "${MSVD:-}" ]; then video --data "$MSVD" "$@"; else echo "video is left out: set MSVD to its folder" >&2; fi
    flickr30k "$@"
}

# A target is planned whole before any of it trains, so that a wrong flag stops it at once.
run_target() {
    local planned
    case " $* " in *" --help "* | *" -h "*) "$target" "$@"; return ;; esac
    planned=$("$target" "$@" --stage plan 2>&1) || { echo "$planned" >&2; exit 1; }
    if ! grep -q '^\[1\] ' <<<"$planned"; then
        echo "error: these flags leave $target no run; \`bash reproduce.sh $target --dry-run\` lists its runs" >&2
        exit 1
    fi
    case " $* " in *" --dry-run "*) "$target" "$@"; return ;; esac
    "$python" "$here/ratt.py" fingerprints
    case " $* " in *" --fresh "*) "$target" "$@" --stage set-aside ;; esac
    "$target" "$@" --stage train
    if [ "$target" = smoke ]; then
        echo "The install works. Toy shapes say nothing about the papers' claims: for those, run reproduce.sh lite."
    fi
}

# Prints those of pyproject.toml's requirements that the target needs. Given "lacking", only those that a Python lacks.
required() {
    "$1" - "$here/pyproject.toml" "$unneeded" "${2:-}" 2>/dev/null <<'END'
import re, sys, tomllib
from importlib.metadata import distributions
numbers = lambda version: [int(n) for n in re.findall(r"\d+", version.split("+")[0])]
project = tomllib.load(open(sys.argv[1], "rb"))["project"]
for wanted in project["dependencies"] + project["optional-dependencies"]["test"]:
    name, least = wanted.split(">=")
    is_there = numbers(next((found.version for found in distributions(name=name)), "")) >= numbers(least)
    if not re.match(sys.argv[2], name) and not (sys.argv[3] and is_there):
        print(wanted)
END
}

is_ready() { local lacks; lacks=$(required "$1" lacking) && [ -z "$lacks" ]; }

# A new environment that borrows the Python's own torch and torchvision if they will do, and otherwise has the pinned ones.
# pip is given the whole list, so that it upgrades nothing past what a borrowed package allows.
install() {
    local lacks wanted borrow=false pip=("$venv/bin/python" -m pip)
    if lacks=$(required "$python" lacking) && [[ $lacks != *torch* ]] && "$python" -c 'import torchvision' 2>/dev/null; then
        borrow=true wanted=($(required "$python"))
    elif "$python" -c 'import sys; v = sys.version_info[:3]; sys.exit(not (3, 11) <= v < (3, 15) or v == (3, 14, 1))'; then
        wanted=($(grep -Ev "^(#|$unneeded)" "$here/requirements.txt"))
    else
        echo "error: the pinned packages need Python 3.11 to 3.14, but not 3.14.1; name one with PYTHON=python3.12" >&2
        exit 1
    fi
    echo "installing ${wanted[*]} into $venv" >&2
    if [ -e "$venv/unfinished" ]; then rm -rf "$venv/bin" "$venv/lib"; fi
    mkdir -p "$venv" && touch "$venv/made-by-reproduce.sh" "$venv/unfinished"
    if ! "$python" -m venv "$venv" >/dev/null 2>&1; then  # Colab and Debian may lack ensurepip
        "$python" -m venv --without-pip "$venv"
        pip=("$python" -m pip --python "$venv/bin/python") wanted+=(pip)
    fi
    if $borrow; then
        "$python" -c 'import sys; print(*(p for p in sys.path if p.endswith("-packages")), sep="\n")' \
            >"$("$venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
    fi
    "${pip[@]}" install "${wanted[@]}" >&2
    if $needs_all; then rm -f "$venv/for-some-targets"; else touch "$venv/for-some-targets"; fi
    rm "$venv/unfinished"
}

venv_is_ready() {
    [ ! -e "$venv/unfinished" ] && ! { $needs_all && [ -e "$venv/for-some-targets" ]; } && is_ready "$venv/bin/python"
}

# A folder that this script did not make is never changed.
may_install() { [ -e "$venv/made-by-reproduce.sh" ] || { [ ! -L "$venv" ] && [ -z "$(ls -A "$venv" 2>/dev/null)" ]; }; }

# Of several workers, one installs. Making a folder is a lock on every file system, and needs no package.
# Its holder writes into it every second. Once that stops, the one waiter that makes the next folder inside takes over.
install_once() {
    local beat last= still=0 waited=0
    lock=$here/.venv.held
    until mkdir "$lock" 2>/dev/null; do
        [ -w "$here" ] || { echo "error: cannot write $venv; name a Python that has the packages with PYTHON=" >&2; exit 1; }
        ((waited++)) || echo "waiting for another install; a killed one's lock ends within $lease s" >&2
        beat=$({ cat "$lock/beat"; ls "$lock"; } 2>&1 | cksum | cut -d' ' -f1) || true
        if [ "$beat" = "$last" ]; then still=$((still + 1)); else last=$beat still=0; fi
        if ((still >= lease)) && mkdir "$lock/after-$beat" 2>/dev/null; then break; fi
        sleep 1
    done
    while kill -0 $$ && echo "$$ $SECONDS" >"$lock/beat"; do sleep 1; done >/dev/null 2>&1 &
    heartbeat=$!
    trap unlock EXIT
    venv_is_ready || install
    trap - EXIT
    unlock
}

unlock() {
    { kill "$heartbeat" && wait "$heartbeat"; } 2>/dev/null || true
    rm -r "$lock"
}

# The Python at hand if it has the packages; otherwise .venv, which is made if need be.
# Beside a user's own .venv that lacks some, ours is .venv-ratt, and borrows from theirs.
setup() {
    python=${PYTHON:-python3} venv=$here/.venv lease=20
    is_ready "$python" && return
    if ! venv_is_ready && ! may_install; then
        if [ -z "${PYTHON:-}" ] && required "$venv/bin/python" >/dev/null; then python=$venv/bin/python; fi
        venv=$here/.venv-ratt
        may_install || { echo "error: $venv was not made by this script; move it away" >&2; exit 1; }
    fi
    venv_is_ready || install_once
    python=$venv/bin/python
}

target=${1:-}
case $target in
    test | setup) unneeded='$' needs_all=true ;;  # a pattern for the names of packages
    tables) unneeded='transformers|opencv|pytest|torch|huggingface|safetensors|nltk' needs_all=false ;;
    smoke | lite | coco | flickr30k | scn | video | beyond | all) unneeded='transformers|opencv|pytest' needs_all=false ;;
    *) sed -n '2,16s/^# \{0,1\}//p' "${BASH_SOURCE[0]}" >&2; exit 2 ;;
esac
shift
setup
case $target in
    setup) echo "$python" ;;
    tables) "$python" "$here/ratt.py" tables "$@" ;;
    test) cd "$here"; exec "$python" -m pytest -m "not whole" "$@" ;;
    *) run_target "$@" ;;
esac
