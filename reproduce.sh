#!/usr/bin/env bash
# The runs behind each table and figure. Rerun a command to go on where it stopped.
#
#   bash reproduce.sh TARGET [flags passed on to every run, such as --preset small --seeds 3]
#
#   smoke      everything below on toy data, in a few minutes
#   test       the tests (flags go to pytest)
#   coco       the RATT paper on MS-COCO
#   flickr30k  the RATT paper on Flickr30k
#   scn        the SCN poster on MS-COCO
#   video      the SCN poster on Youtube2Text (needs --data)
#   beyond     our additions, on MS-COCO's five tasks and on ten, or on another --dataset
#   all        coco, scn, beyond and flickr30k; video too if MSVD names its folder
#   setup      only make the environment
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

grid() { "$python" "$here/ratt.py" grid "$@"; }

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

coco() {
    paper --dataset coco "${mask_ablation[@]}" \
        --once "$soft --s-max 50" --once "$soft --s-max 250" --once "$soft --s-max 400" --once "$soft --s-max 1000" \
        "$@"
}

flickr30k() {
    paper --dataset flickr30k \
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
    if on_cocos_own_tasks "$@"; then
        grid --kind beyond --dataset coco --tasks "$here/docs/ten_tasks.json" \
            --run "--strategy ft" \
            --run "--strategy ratt" \
            --run "--strategy ratt+" \
            "$@"
    fi
}

on_cocos_own_tasks() {
    local dataset=coco previous=""
    for word in "$@"; do
        case $word in
            --tasks | --tasks=* | --split | --split=* | --from | --from=* | -h | --help) return 1 ;;
            --dataset=*) dataset=${word#*=} ;;
        esac
        if [ "$previous" = --dataset ]; then dataset=$word; fi
        previous=$word
    done
    [ "$dataset" = coco ]
}

smoke() {
    local toy=(--dataset toy --preset toy)
    scn "${toy[@]}" --epochs 3 "$@"
    paper "${toy[@]}" --split incremental --epochs 3 --once "$soft --s-max 50" "$@"
    beyond "${toy[@]}" "$@"
    paper "${toy[@]}" "${mask_ablation[@]}" --once "$soft --s-max 50" "$@"
}

# Flickr30k comes last, since it stops until its photos have been put in place.
all() {
    case " $* " in *" --data"[\ =]* | *" --features"[\ =]*)
        echo "error: all spans several datasets; give --data and --features to one target at a time" >&2
        exit 1 ;;
    esac
    coco "$@"
    scn "$@"
    beyond "$@"
    if [ -n "${MSVD:-}" ]; then video --data "$MSVD" "$@"; else echo "video is left out: set MSVD to its folder" >&2; fi
    flickr30k "$@"
}

has_packages() {
    "$1" - 2>/dev/null <<'END'
import importlib.util, sys
needed = "torch torchvision numpy nltk pytest matplotlib tqdm huggingface_hub safetensors PIL filelock".split()
sys.exit(sys.version_info < (3, 11) or not all(map(importlib.util.find_spec, needed)))
END
}

venv_is_ready() { [ ! -e "$here/.venv/unfinished" ] && has_packages "$here/.venv/bin/python"; }

# The Python at hand if it has the packages; otherwise .venv, which is made if need be.
setup() {
    python=${PYTHON:-python3}
    has_packages "$python" && return
    if venv_is_ready; then python=$here/.venv/bin/python; return; fi
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
        echo "error: this needs Python 3.11 or later; name one with PYTHON=python3.12" >&2
        exit 1
    fi
    {
        "$python" -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX)' # of several workers, one installs
        if ! venv_is_ready; then
            echo "installing requirements.txt into $here/.venv" >&2
            mkdir -p "$here/.venv" && touch "$here/.venv/unfinished"
            "$python" -m venv "$here/.venv"
            "$here/.venv/bin/python" -m pip install -r "$here/requirements.txt" >&2
            rm "$here/.venv/unfinished"
        fi
    } 9>"$here/.venv.lock"
    python=$here/.venv/bin/python
}

target=${1:-}
case $target in
    smoke | test | coco | flickr30k | scn | video | beyond | all | setup) shift ;;
    *) sed -n '2,14s/^# \{0,1\}//p' "${BASH_SOURCE[0]}" >&2; exit 2 ;;
esac
setup
case $target in
    setup) echo "$python" ;;
    test) cd "$here"; exec "$python" -m pytest "$@" ;;
    *) "$target" "$@" ;;
esac
