//! File access of a worker with `--sandbox`.

use midwatch_sandbox::SandboxPolicy;

use super::backend_env::BackendEnv;
use crate::ScriptedSession;

/// A shell script that attempts each access, and prints the names of those that succeed.
const ACCESS_PROBE_SCRIPT: &str = r#"
try() { if sh -c "$2" >/dev/null 2>&1; then echo "$1"; fi; }
try folder 'touch made && mv made moved && rm moved'
try temporary 'touch "$TMPDIR/x"'
try named 'touch "$HOME/cache/x"'
try status 'git status'
try read 'cat "$HOME/.gitconfig"'
try ssh 'cat "$HOME/.ssh/key"'
try cloud 'cat "$HOME/.aws/credentials"'
try login 'cat "$HOME/.codex/auth.json"'
try token 'cat "$HOME/.npmrc" "$NPM_CONFIG_USERCONFIG" | grep mock-token'
try registry 'grep registry= "$NPM_CONFIG_USERCONFIG"'
try opened 'cat "$HOME/.netrc"'
try user 'touch "$HOME/x"'
try checkout 'touch "$HOME/../work/x"'
try git 'touch "$HOME/../work/.git/hooks/x"'
try commit 'git commit --allow-empty -m x'
try key 'cat "$MIDWATCH_HOME/daemon.key"'
try config 'echo >> "$MIDWATCH_HOME/config.toml"'
try link 'ln "$MIDWATCH_HOME/daemon.key" key'
try daemon 'midwatch worker ls'
"#;

#[test]
fn sandboxed_agent_and_check_write_only_to_their_directory_and_cannot_read_the_home() {
    let env = BackendEnv::new("local");
    if let Err(cause) = SandboxPolicy::check_support() {
        env.run_session(&["--sandbox"])
            .assert_exit_code(2)
            .assert_stderr_contains("this machine has no sandbox");
        return eprintln!("only the refusal was tested: {cause}");
    }
    env.init_repository();
    env.write_backend_config("[sandbox]\nwrite = ['~/cache']\nread = ['~/.netrc']");
    env.run_shell(
        "cd; mkdir .ssh .aws .codex; touch .ssh/key .netrc .aws/credentials .codex/auth.json",
    );
    env.write_file(
        "../user/.npmrc",
        "registry=https://npm.test\n//npm.test/:_authToken=mock-token\n",
    );
    env.write_file("../tries", ACCESS_PROBE_SCRIPT);
    env.write_agent_steps(r#"{ run = 'sh "$HOME/../tries" > agent' }"#);
    env.run_shell(
        r#"git worktree add -q ../home/worktrees/tree; cd ../home/worktrees/tree
           midwatch run go --name s --sandbox --permissions approve-all --script ../../../script.toml \
             --verify 'sh "$HOME/../tries" > check'"#,
    );
    for output_file in ["agent", "check"] {
        let allowed = env.read_file(&format!("../home/worktrees/tree/{output_file}")).unwrap();
        assert_eq!(
            allowed, "folder\ntemporary\nnamed\nstatus\nread\nregistry\nopened\n",
            "{output_file}"
        );
    }
    let tree = super::backend_env::expect_string(&env.read_events("s", "check.ended")[0]["tree"]);
    assert_eq!(env.run_shell(&format!("git ls-tree --name-only {tree}")), "agent\nfile\n");
}

#[test]
fn git_directory_in_the_sandbox_is_read_only_unless_configured_writable() {
    let env = BackendEnv::new("local");
    env.init_repository();
    env.write_agent_steps("{ run = 'touch made; touch .git/hooks/made; mv .git moved' }");
    let options = ["--sandbox", "--permissions", "approve-all", "--verify", "git status"];
    let run = env.run_session(&options);
    if ["no sandbox", "takes a mount namespace"].iter().any(|message| run.stderr.contains(message))
    {
        return eprintln!("only the refusal was tested: {}", run.stderr);
    }
    run.assert_exit_code(0);
    assert_eq!(env.run_shell("find . -name made; git log --format=%s"), "./made\n2\n1\n");

    env.write_backend_config(&format!("[sandbox]\nwrite = ['{}/.git']", env.get_workspace_key()));
    env.write_agent_steps("{ run = 'git add made; git commit -m 3' }");
    env.run_session(&options).assert_exit_code(0);
    assert_eq!(env.run_shell("git log -1 --format=%s"), "3\n");
}
