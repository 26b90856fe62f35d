#!/usr/bin/env bash
#SBATCH --cpus-per-task=1
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Flags that several rows share.
pool='--vectorization envpool' # the same tasks, stepped faster
scarce='--total-timesteps 5000 --num-envs 2 --num-steps 16 --hidden-dim 64 --gamma 0.9 --gae-lambda 0' # few steps

# One row per experiment. Its runs go to OUT/NAME/TASK/seed-N, and each one's output to seed-N.log beside it.
table() {
    cat <<TABLE
set     name         script          task                 flags
quick   grpo         grpo_cartpole   CartPole-v1          --total-timesteps 100000
quick   ppo          ppo_continuous  CartPole-v1          --total-timesteps 50000
quick   trpo         trpo            CartPole-v1          --total-timesteps 50000
quick   hybrid       hybrid_grpo     CartPole-v1          --total-timesteps 50000
quick   grpo         grpo_cartpole   Acrobot-v1           --total-timesteps 200000
quick   ppo          ppo_continuous  Acrobot-v1           --total-timesteps 100000
quick   grpo         grpo_cartpole   Pendulum-v1          --total-timesteps 100000
quick   ppo          ppo_continuous  Pendulum-v1          --total-timesteps 100000
quick   trpo         trpo            Pendulum-v1          --total-timesteps 100000
quick   hybrid       hybrid_grpo     Pendulum-v1          --total-timesteps 50000
quick   ppo          ppo_continuous  MountainCarContinuous-v0 --total-timesteps 200000
quick   trpo         trpo            MountainCarContinuous-v0 --total-timesteps 200000
quick   ppo          ppo_continuous  Taxi-v4              --total-timesteps 200000 --action-mask --eval-episodes 200

grpo    grpo-30k     grpo_cartpole   CartPole-v1          --total-timesteps 30000
grpo    grpo         grpo_cartpole   Reacher-v5           --total-timesteps 200000 $pool
grpo    grpo         grpo_cartpole   HalfCheetah-v5       --total-timesteps 1000000 $pool
grpo    grpo         grpo_cartpole   Hopper-v5            --total-timesteps 1000000 $pool
grpo    grpo         grpo_cartpole   LunarLander-v3       --total-timesteps 1000000 $pool
grpo    grpo         grpo_cartpole   InvertedPendulum-v5  --total-timesteps 50000 $pool
grpo    grpo         grpo_cartpole   Pusher-v5            --total-timesteps 200000 $pool
grpo    grpo         grpo_cartpole   Swimmer-v5           --total-timesteps 200000 $pool

landers ppo          ppo_continuous  LunarLander-v3       --total-timesteps 500000 $pool
landers trpo         trpo            LunarLander-v3       --total-timesteps 500000 $pool
landers ppo          ppo_continuous  LunarLanderContinuous-v3 --total-timesteps 500000 $pool
landers trpo         trpo            LunarLanderContinuous-v3 --total-timesteps 500000 $pool
landers ppo          ppo_continuous  BipedalWalker-v3     --total-timesteps 400000 $pool
landers trpo         trpo            BipedalWalker-v3     --total-timesteps 500000 $pool

early   ppo-200k     ppo_continuous  HalfCheetah-v5       --total-timesteps 200000 $pool
early   ppo-200k     ppo_continuous  Hopper-v5            --total-timesteps 200000 $pool
early   ppo-200k     ppo_continuous  shimmy:dm_control/walker-walk-v0 --total-timesteps 200000 --eval-episodes 10
early   paper-200k   ppo_continuous  HalfCheetah-v5       --total-timesteps 200000 $pool --paper
early   paper-200k   ppo_continuous  Hopper-v5            --total-timesteps 200000 $pool --paper

full    ppo          ppo_continuous  HalfCheetah-v5       $pool
full    trpo         trpo            HalfCheetah-v5       $pool
full    ppo          ppo_continuous  Hopper-v5            $pool
full    trpo         trpo            Hopper-v5            $pool
full    ppo          ppo_continuous  Walker2d-v5          $pool
full    trpo         trpo            Walker2d-v5          $pool
full    ppo          ppo_continuous  Ant-v5               $pool
full    ppo          ppo_continuous  Humanoid-v5          $pool

control ppo          ppo_continuous  shimmy:dm_control/ball_in_cup-catch-v0
control ppo          ppo_continuous  shimmy:dm_control/cartpole-swingup-v0
control ppo          ppo_continuous  shimmy:dm_control/cheetah-run-v0
control ppo          ppo_continuous  shimmy:dm_control/finger-spin-v0
control ppo          ppo_continuous  shimmy:dm_control/pendulum-swingup-v0
control ppo          ppo_continuous  shimmy:dm_control/reacher-hard-v0
control ppo          ppo_continuous  shimmy:dm_control/walker-walk-v0

hybrid  hybrid-grpo  hybrid_grpo     Reacher-v5           $scarce --num-samples 8
hybrid  plain-ppo    ppo_continuous  Reacher-v5           $scarce

pong    pixels       ppo_pixels      PongNoFrameskip-v4
atari   pixels       ppo_pixels      BreakoutNoFrameskip-v4 --total-timesteps 1000000
atari   pixels       ppo_pixels      SpaceInvadersNoFrameskip-v4 --total-timesteps 1000000
car     pixels       ppo_pixels      CarRacing-v3         --total-timesteps 300000

TABLE
    # GRPO's variants on a task that rewards long episodes, and on one with Box actions.
    while read -r variant change; do
        cat <<TABLE
variants $variant    grpo_cartpole   CartPole-v1          $change --total-timesteps 30000
variants $variant    grpo_cartpole   Pendulum-v1          $change --total-timesteps 100000 $pool
TABLE
    done <<VARIANTS
textbook      --paper
stepwise      --paper --advantage stepwise
VARIANTS
    # The scorecard is its two halves.
    while read -r half task episodes; do
        task="benchmarks.scorecard:$task-v0 --eval-episodes $episodes"
        cat <<TABLE
$half   grpo         grpo_cartpole    $task --total-timesteps 300000
$half   ppo          ppo_continuous   $task --total-timesteps 100000
$half   trpo         trpo             $task --total-timesteps 100000
$half   hybrid       hybrid_grpo      $task --total-timesteps 100000
$half   sb3-ppo      benchmarks/peers $task --total-timesteps 100000 --algorithm ppo
TABLE
    done < <(scorecard_tasks)
    # PPO without each addition in turn. With them all, it is the scorecard's ppo, and the early set's ppo-200k.
    while read -r part change; do
        echo "ablation $part ppo_continuous Hopper-v5 --total-timesteps 200000 $pool $change"
        while read -r _ task episodes; do
            task="benchmarks.scorecard:$task-v0 --eval-episodes $episodes"
            echo "ablation $part ppo_continuous $task --total-timesteps 100000 $change"
        done < <(scorecard_tasks)
    done <<PARTS
no-window         --window 1 --num-steps 128
no-centre-values  --no-centre-values
no-critic-first   --no-critic-first
no-refocus        --no-refocus
no-running-spread --no-running-spread
no-steering       --steer-kl 0
no-held-noise     --no-hold-noise
no-lasting-noise  --noise-steps 1
no-bound          --bound-coef 0
no-entropy-bonus  --explore-coef 0
no-soap           --soap-dim 0
no-critic-norm    --no-critic-norm
no-scaled-noise   --init-log-std 0
PARTS
}

# A task that depends much on luck is scored on more episodes.
scorecard_tasks() {
    cat <<TASKS
tuning   Carts      20
tuning   Heater     20
tuning   Cruise     10
tuning   Drone      20
tuning   Salary     20
tuning   Gripper    20
tuning   Shop       50
tuning   Battery    20
tuning   Signal     200
tuning   Catalogue  50
tuning   Press      300
checking Crane      20
checking Dosing     20
checking Convoy     20
checking Docking    20
checking Maze       10
checking Depot      20
checking Dispatch   20
checking Seats      100
checking Fishery    50
checking Generators 20
checking House      400
TASKS
}

usage() {
    cat <<'USAGE'
Usage: ./benchmark.sh [options] [-- flags for every run]        or: sbatch --array=0-N benchmark.sh [the same]
  --set NAME       quick (default), scorecard or its half tuning or checking, grpo, landers, early, full, control,
                   ablation, variants, hybrid, pong, atari, car or all
  --rows REGEX     only the rows whose NAME/TASK matches, such as 'ppo/(Hopper|Walker)'
Or, for an experiment of your own:
  --script FILE    such as ppo_continuous.py, or your edited copy
  --name NAME      names the experiment and its folder
  --env-ids LIST   such as "Hopper-v5 Ant-v5" or Hopper-v5,Ant-v5. With --set scorecard, tuning or checking in its place,
                   your copy and the script that it came from both run, and a report compares them
With either:
  --seeds LIST     such as "1 2 3" or 1,2,3 (default 1 to 5)
  --jobs N         runs at a time (default 2)
  --steps N        train every row for this many steps instead
  --out DIR        default runs/benchmark
  --track          log to wandb, grouped by row and tagged with the commit
  --any-code       skip or resume a run even if its script has been edited since
  --dry-run        print each run's array index and command, and run nothing
Finished runs are skipped and interrupted ones resumed, unless their settings or their script differ from the command's.
Set PYTHON to choose the interpreter. Rows with --vectorization envpool need EnvPool, the landers and car Box2D, the
control set dm_control and shimmy, and pong and atari ale-py.
USAGE
}

refuse() { echo "benchmark.sh: $1" >&2; exit 2; }

chosen_set='' rows=. seeds='1 2 3 4 5' jobs=2 steps='' out=runs/benchmark track='' dry_run='' any_code=''
own_script='' own_name='' own_tasks=''
while (($#)); do
    [[ $1 != --?*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
    case $1 in
        --set | --rows | --script | --name | --env-ids | --seeds | --jobs | --steps | --out)
            [[ ${2:-} && $2 != --* ]] || refuse "$1 needs a value" ;;
    esac
    case $1 in
        --set) chosen_set=$2; shift ;;
        --rows) rows=$2; shift ;;
        --script) own_script=$2; shift ;;
        --name) own_name=$2; shift ;;
        --env-ids) while [[ ${2:-} && $2 != --* ]]; do own_tasks+=" ${2//,/ }"; shift; done ;;
        --seeds) seeds=${2//,/ }; shift ;;
        --jobs) jobs=$2; shift ;;
        --steps) steps=$2; shift ;;
        --out) out=${2/#\~\//$HOME/}; shift ;;
        --track) track=yes ;;
        --any-code) any_code=--any-code ;;
        --dry-run) dry_run=yes ;;
        -h | --help) usage; exit ;;
        --) shift; break ;;
        *) refuse "unknown option $1; flags for the script go after --. See --help" ;;
    esac
    shift
done
[[ $jobs =~ ^[1-9][0-9]*$ ]] || refuse "--jobs is $jobs, but must be a whole number, at least 1"
[[ $seeds =~ ^\ *[0-9][0-9\ ]*$ ]] || refuse "--seeds is $seeds, but must be whole numbers such as 1,2,3"
[[ $steps =~ ^([1-9][0-9.]*(e[0-9]+)?)?$ ]] || refuse "--steps is $steps, but must be a number such as 50000 or 1e6"
for word in "$@"; do
    [[ ! $word =~ ^--(seed|env.id|exp.name|run.dir|resume)(=|$) ]] || refuse "$word is set for each run; see --help"
done

export OMP_NUM_THREADS=1 # NumPy would spread its work over every core, which the other runs need
checkout=$(dirname "$0")
[[ -e $checkout/trpo.py ]] || checkout=${SLURM_SUBMIT_DIR:-.} # sbatch runs a copy of this file from its spool folder
commit=$(git -C "$checkout" describe --always --dirty 2>/dev/null || echo no-commit)

export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$checkout # where an edited copy finds the scorecard's tasks

all_rows=$(table | tail -n +2 | grep .) original=''
if [[ $own_script$own_name$own_tasks ]]; then
    [[ $own_script && $own_name && ${own_tasks:+own}$chosen_set =~ ^(own|scorecard|tuning|checking)$ ]] ||
        refuse "an experiment of your own needs --script, --name, and either --env-ids or a set of the scorecard"
    own_script=${own_script%.py}.py
    [[ -f $own_script ]] || own_script=$checkout/$own_script
    [[ -f $own_script ]] || refuse "there is no script $own_script"
    if [[ $own_tasks ]]; then
        read -ra tasks <<<"$own_tasks"
        chosen_set=own all_rows=$(printf 'own - - %s\n' "${tasks[@]}")
    else # each row of the script that was copied, and the same row for the copy
        copied=$(sed -n 's/^SCRIPT = "\(.*\)".*/\1/p' "$own_script")
        all_rows=$(awk -v copied="$copied" '$1 ~ /tuning|checking/ && $3 == copied {print; $2 = $3 = "-"; print}' <<<"$all_rows")
        read -r _ original _ <<<"$all_rows"
        [[ $original ]] || refuse "$own_script is not a copy of one of the four main scripts: its SCRIPT is '$copied'"
        [[ $original != "$own_name" ]] || refuse "--name $own_name is the original's: choose another"
    fi
fi
chosen_set=${chosen_set:-quick} sets=^$chosen_set\$
[[ $chosen_set != scorecard ]] || sets='tuning|checking'

# each_run ACTION FLAGS...: sets index, name, task, folder and command for every chosen run, and calls ACTION.
each_run() {
    index=-1
    for seed in $seeds; do
        while read -r row_set name script task flags; do
            file=$checkout/$script.py given=("${@:2}")
            [[ $script != - ]] || name=$own_name file=$own_script
            [[ $name != "$original" ]] || given=() # flags after -- are a part of the change
            [[ $script == benchmarks/* ]] || given+=(${track:+--track})
            [[ ($row_set =~ $sets || $chosen_set == all) && $name/$task =~ $rows ]] || continue
            index=$((index + 1))
            [[ ${SLURM_ARRAY_TASK_ID:-$index} == "$index" ]] || continue
            folder=$out/$name/$task${steps:+-$steps-steps}/seed-$seed
            read -ra command <<<"--env-id $task --seed $seed $flags"
            command=("$file" "--exp-name=$name" "${command[@]}" ${given[@]+"${given[@]}"})
            command+=(${steps:+--total-timesteps "$steps"} "--run-dir=$folder")
            "$1"
        done <<<"$all_rows"
    done
}

# shellcheck disable=SC2329 # each_run calls it
note_if_begun() { [[ ! -e $folder/config.json ]] || begun+=("${command[@]}" ''); }

# shellcheck disable=SC2329 # each_run calls it
start() {
    command=("${PYTHON:-python}" "${command[@]}")
    [[ ! -e $folder/checkpoint.pt ]] || command+=("--resume=$folder")
    if [[ -e $folder/summary.json ]]; then
        echo "$index finished: $folder"
    elif [[ $dry_run ]]; then
        echo "$index$(printf ' %q' "${command[@]}")"
    else
        while (($(jobs -rp | wc -l) >= jobs)); do sleep 0.2; done
        echo "$index running: $folder"
        mkdir -p -- "$folder"
        WANDB_RUN_GROUP=$name-$task-$commit WANDB_TAGS=$commit "${command[@]}" </dev/null >>"$folder.log" 2>&1 &
        started+=("$folder")
    fi
}

# On a signal, every run stops before this script ends. Each resumes from its last checkpoint.
# shellcheck disable=SC2329 # the traps call it
stop() { trap '' INT TERM; jobs -p | xargs kill 2>/dev/null || true; wait; exit "$1"; }
trap 'stop 130' INT
trap 'stop 143' TERM

begun=() started=()
each_run note_if_begun "$@"
((index >= 0)) || refuse "no row is in the set '$chosen_set' and matches '$rows'"
((${SLURM_ARRAY_TASK_ID:-0} <= index)) || refuse "array index $SLURM_ARRAY_TASK_ID is past the last run, $index"
if ((${#begun[@]})); then
    printf '%s\0' "${begun[@]}" | "${PYTHON:-python}" "$checkout/benchmarks/runner/same_settings.py" $any_code ||
        refuse "nothing was run. The old runs stand. For other settings or code, choose another --name or --out"
fi
each_run start "$@"
wait

status=0
for folder in ${started[@]+"${started[@]}"}; do
    [[ -e $folder/summary.json ]] || { echo "FAILED: $folder; see $folder.log" >&2; status=1; }
done
if [[ $original && ! $dry_run${SLURM_ARRAY_TASK_ID:-} ]]; then
    "${PYTHON:-python}" "$checkout/benchmarks/report.py" "$out/$original" "$out/$own_name" --out "$out/$own_name" \
        --compare "$original" $any_code || status=1
fi
exit $status
