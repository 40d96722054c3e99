//! The shell programs that agents, workflows and checks run.

/// The name and the source of each program.
pub const ALL: [(&str, &str); 4] = [("work", WORK), ("check", CHECK), ("act", ACT), ("edit", EDIT)];

/// `work JOB LANE` adds a line to the job's file, and leaves a process for Midwatch to end.
const WORK: &str = r#"echo "began $1 $2 $$" >> "$HOME/ledger"
sleep 3600 > /dev/null 2>&1 &
sleep 0.05
echo "$1" >> "$1"
echo "ended $1 $2 $$" >> "$HOME/ledger""#;

/// `check N [JOB]` passes once the job's file has N lines. `JOB` defaults to the task that the
/// message of `HEAD` names. It leaves a process for Midwatch to end, unless `IS_RECHECK` is set.
const CHECK: &str = r#"job=${2:-$(git log -1 --format=%B | sed -n 's/^Task: //p')}
[ "$IS_RECHECK" ] || { sleep 3600 > /dev/null 2>&1 & }
[ -f "$job" ] && [ "$(grep -c . "$job")" -ge "$1" ] && echo "passed $job" >> "$HOME/ledger""#;

/// One turn of an agent. Its branch or its prompt names the job. A child task's job is its id,
/// which is the name of its worktree.
const ACT: &str = r#"branch=$(git branch --show-current)
job=$(echo "${branch:-$(cat .prompt)}" | grep -oE 'job[0-9]+' | head -1)
job=${job:-${PWD##*/}}
[ -z "$branch" ] || edit "$job" "$branch"
exec work "$job" "${PWD##*/}""#;

/// `edit JOB BRANCH` writes two new files in a task's worktree, of which git ignores one.
///
/// If `BRANCH` has the word `generated`, it also writes an ignored file that the check requires,
/// and stops ignoring it once a prompt reports ignored files. If `BRANCH` has a word `sharedN`, it
/// resolves any conflict in that file, and appends a line.
const EDIT: &str = r#"for file in "agent-$1-$$.txt" "agent-$1-$$.log"; do
  echo "content of $file" > "$file" && echo "wrote $file" >> "$HOME/ledger"
done
case $2 in
*-generated-*)
  mkdir -p "$1.d" && echo "$1" > "$1.d/input.gen"
  if grep -q 'that git ignores' .prompt; then
    echo "unignored $1" >> "$HOME/ledger"
    echo '!*.gen' > "$1.d/.gitignore"
  fi ;;
*-shared*)
  file=$(echo "$2" | grep -oE 'shared[0-9]+')
  if grep -qs '^<<<<<<<' "$file"; then
    echo "resolved $1" >> "$HOME/ledger"
    sed -i '/^[<=>|]/d' "$file"
  fi
  echo "$1" >> "$file" ;;
esac"#;
