#!/usr/bin/env bash
#SBATCH --cpus-per-task=1
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Flags that several rows share.
upright='--gamma 0.995 --gae-lambda 0.95 --num-envs 16 --num-steps 128' # a fall costs far ahead
ant='--gae-lambda 0.8 --num-envs 16 --num-steps 128'                    # effects are quick
swim='--gamma 0.9999 --init-log-std 0 --num-envs 4 --num-steps 1000 --num-minibatches 8'
bold='--target-kl 0.05 --cg-stride 4 --update-epochs 5' # longer TRPO steps, more carefully aimed
acrobot='--total-timesteps 400000 --vectorization envpool'
small='--num-envs 4 --num-steps 64 --num-minibatches 2 --update-epochs 6' # Hybrid GRPO's own batch shape

# One row per experiment. Its runs go to OUT/NAME/TASK/seed-N, and each one's output to seed-N.log beside it.
table() {
    cat <<TABLE
set     name         script          task                 flags
quick   grpo         grpo_cartpole   CartPole-v1
quick   ppo          ppo_continuous  InvertedPendulum-v5  --total-timesteps 150000
quick   trpo         trpo            InvertedPendulum-v5  --total-timesteps 150000
quick   ppo          ppo_continuous  Pendulum-v1          --total-timesteps 300000 --gamma 0.95
quick   trpo         trpo            Pendulum-v1          --total-timesteps 300000 --gamma 0.95
quick   trpo         trpo            CartPole-v1          --total-timesteps 200000
quick   trpo         trpo            Acrobot-v1           --total-timesteps 200000
quick   hybrid       hybrid_grpo     CartPole-v1          --total-timesteps 150000

full    ppo          ppo_continuous  HalfCheetah-v5
full    trpo         trpo            HalfCheetah-v5
full    ppo          ppo_continuous  Hopper-v5            $upright
full    trpo         trpo            Hopper-v5            $upright $bold --init-log-std -0.2
full    ppo          ppo_continuous  Walker2d-v5          $upright
full    trpo         trpo            Walker2d-v5          $upright $bold
full    ppo          ppo_continuous  Ant-v5               $ant --init-log-std -1 --gamma 0.98 --learning-rate 1e-3 --ent-coef 0.005
full    trpo         trpo            Ant-v5               $ant $bold --init-log-std -1.1 --init-gain 0.35 --learning-rate 1e-3
full    ppo          ppo_continuous  Swimmer-v5           $swim --gae-lambda 0.98
full    trpo         trpo            Swimmer-v5           $swim $bold --gae-lambda 0.995

grpo    groups-1     grpo_cartpole   CartPole-v1          --n-groups 1
grpo    groups-2     grpo_cartpole   CartPole-v1          --n-groups 2
grpo    groups-3     grpo_cartpole   CartPole-v1          --n-groups 3
grpo    groups-6     grpo_cartpole   CartPole-v1          --n-groups 6
grpo    no-baseline  grpo_cartpole   CartPole-v1          --no-baseline
grpo    zscore       grpo_cartpole   CartPole-v1          --advantage zscore
grpo    groups-1     grpo_cartpole   Acrobot-v1           $acrobot --n-groups 1
grpo    groups-2     grpo_cartpole   Acrobot-v1           $acrobot --n-groups 2
grpo    groups-3     grpo_cartpole   Acrobot-v1           $acrobot --n-groups 3
grpo    groups-6     grpo_cartpole   Acrobot-v1           $acrobot --n-groups 6
grpo    no-baseline  grpo_cartpole   Acrobot-v1           $acrobot --no-baseline
grpo    zscore       grpo_cartpole   Acrobot-v1           $acrobot --advantage zscore
grpo    groups-4     grpo_cartpole   Acrobot-v1           --total-timesteps 400000 --n-groups 4

hybrid  hybrid-grpo  hybrid_grpo     Reacher-v5           --total-timesteps 25000 --gae-lambda 0.7 --learning-rate 1e-2 --num-samples 8
hybrid  plain-ppo    ppo_continuous  Reacher-v5           --total-timesteps 25000 --gae-lambda 0.7 --learning-rate 1e-2 $small
hybrid  hybrid-grpo  hybrid_grpo     Pendulum-v1          --total-timesteps 30000 --gamma 0.95 --gae-lambda 0.7 --num-samples 8
hybrid  plain-ppo    ppo_continuous  Pendulum-v1          --total-timesteps 30000 --gamma 0.95 --learning-rate 3e-3 $small
hybrid  hybrid-grpo  hybrid_grpo     HalfCheetah-v5       --total-timesteps 50000 --gae-lambda 0.7 --num-samples 8
hybrid  plain-ppo    ppo_continuous  HalfCheetah-v5       --total-timesteps 50000 --gae-lambda 0.7 --learning-rate 3e-3 $small
hybrid  hybrid-grpo  hybrid_grpo     CartPole-v1          --total-timesteps 30000
hybrid  plain-ppo    hybrid_grpo     CartPole-v1          --total-timesteps 30000 --num-samples 1 --reward-scaling none
TABLE
}

usage() {
    cat <<'USAGE'
Usage: ./benchmark.sh [options]        or: sbatch --array=0-N benchmark.sh [options]
  --set NAME     quick (default), full, grpo, hybrid, or all
  --rows REGEX   only the rows whose NAME/TASK matches, such as 'ppo/(Hopper|Ant)'
  --seeds LIST   such as "1 2 3" or 1,2,3 (default 1 to 5)
  --jobs N       runs at a time (default 2)
  --steps N      train every row for this many steps instead
  --out DIR      default runs/benchmark
  --track        log to wandb, grouped by row and tagged with the commit
  --dry-run      print each run's array index and command, and run nothing
Finished runs are skipped and interrupted ones resumed. Set PYTHON to choose the interpreter.
The grpo set needs EnvPool: pip install envpool.
USAGE
}

refuse() { echo "benchmark.sh: $1" >&2; exit 2; }

chosen_set=quick rows='' seeds='1 2 3 4 5' jobs=2 steps='' out=runs/benchmark track='' dry_run=''
while (($#)); do
    [[ $1 != --*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
    case $1 in
        --set | --rows | --seeds | --jobs | --steps | --out) (($# > 1)) || refuse "$1 needs a value" ;;
    esac
    case $1 in
        --set) chosen_set=$2; shift ;;
        --rows) rows=$2; shift ;;
        --seeds) seeds=${2//,/ }; shift ;;
        --jobs) jobs=$2; shift ;;
        --steps) steps=$2; shift ;;
        --out) out=$2; shift ;;
        --track) track=yes ;;
        --dry-run) dry_run=yes ;;
        -h | --help) usage; exit ;;
        *) refuse "unknown option $1; see --help" ;;
    esac
    shift
done
[[ $jobs =~ ^[1-9][0-9]*$ ]] || refuse "--jobs is $jobs, but must be a whole number, at least 1"
[[ $seeds =~ ^\ *[0-9][0-9\ ]*$ ]] || refuse "--seeds is $seeds, but must be whole numbers such as 1,2,3"
[[ $steps =~ ^([1-9][0-9.]*(e[0-9]+)?)?$ ]] || refuse "--steps is $steps, but must be a number such as 50000 or 1e6"

export OMP_NUM_THREADS=1 # NumPy would spread a wide network over every core, which the other runs need
checkout=$(dirname "$0")
[[ -e $checkout/trpo.py ]] || checkout=${SLURM_SUBMIT_DIR:-.} # sbatch runs a copy of this file from its spool folder
commit=$(git -C "$checkout" describe --always --dirty 2>/dev/null || echo no-commit)

# On a signal, every run saves a checkpoint before this script ends.
# shellcheck disable=SC2329 # the traps call it
stop() { trap '' INT TERM; jobs -p | xargs kill 2>/dev/null || true; wait; exit "$1"; }
trap 'stop 130' INT
trap 'stop 143' TERM

index=-1 started=()
for seed in $seeds; do
    while read -r row_set name script task flags; do
        [[ ($chosen_set == "$row_set" || $chosen_set == all) && $name/$task =~ $rows ]] || continue
        index=$((index + 1))
        [[ ${SLURM_ARRAY_TASK_ID:-$index} == "$index" ]] || continue
        folder=$out/$name/$task${steps:+-$steps-steps}/seed-$seed
        read -ra command <<<"--env-id $task --exp-name $name --seed $seed $flags ${steps:+--total-timesteps $steps}"
        command=("${PYTHON:-python}" "$checkout/$script.py" "${command[@]}" ${track:+--track} "--run-dir=$folder")
        [[ ! -e $folder/checkpoint.pt ]] || command+=("--resume=$folder")
        if [[ -e $folder/summary.json ]]; then
            echo "$index finished: $folder"
        elif [[ $dry_run ]]; then
            echo "$index$(printf ' %q' "${command[@]}")"
        else
            while (($(jobs -rp | wc -l) >= jobs)); do sleep 0.2; done
            echo "$index running: $folder"
            mkdir -p -- "$folder"
            [[ -s $folder/metrics.jsonl || -e $folder/checkpoint.pt ]] || rm -f -- "$folder/metrics.jsonl" # killed at birth
            WANDB_RUN_GROUP=$name-$task-$commit WANDB_TAGS=$commit "${command[@]}" </dev/null >>"$folder.log" 2>&1 &
            started+=("$folder")
        fi
    done < <(table | tail -n +2 | grep .)
done
wait
((index >= 0)) || refuse "no row is in the set '$chosen_set' and matches '$rows'"
((${SLURM_ARRAY_TASK_ID:-0} <= index)) || refuse "array index $SLURM_ARRAY_TASK_ID is past the last run, $index"

status=0
for folder in ${started[@]+"${started[@]}"}; do
    [[ -e $folder/summary.json ]] || { echo "FAILED: $folder; see $folder.log" >&2; status=1; }
done
exit $status
