# Creates, in the directory $1, a repository that borrows the objects of the current worktree's, and
# has a copy of its refs, config and index. $1/pointer is a `.git` file that selects it.
set -eu
{ read -r git_directory; read -r common_directory; } <<PATHS
$(git rev-parse --path-format=absolute --git-dir --git-common-dir)
PATHS
worktree_state=$1/worktrees/private
mkdir -p "$1/objects/info" "$1/refs" "$worktree_state"
echo "$common_directory/objects" >"$1/objects/info/alternates"

# Most of these are optional. The last line fails if one that git needs is missing.
cd "$common_directory"
cp -Rp HEAD config info packed-refs reftable shallow "$1" 2>/dev/null || true
cp -Rp refs/heads refs/remotes refs/tags "$1/refs" 2>/dev/null || true
cd "$git_directory"
cp -Rp HEAD config.worktree git-crypt gitdir index info reftable sharedindex.* "$worktree_state" 2>/dev/null || true
echo ../.. >"$worktree_state/commondir"
echo "gitdir: $worktree_state" >"$1/pointer"
test -f "$1/config" && test -f "$worktree_state/HEAD" && test -f "$worktree_state/index"
