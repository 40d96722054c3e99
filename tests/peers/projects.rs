//! Tasks in each project kind, with its real toolchain, a real agent and no configuration.

mod kinds;
mod scenario;
mod script;

use midwatch_scripted_model::Peer;

use self::scenario::check_project;

#[test]
fn tasks_work_in_an_active_virtualenv_with_an_editable_install() {
    check_project(&kinds::VIRTUALENV, Peer::Codex, &[]);
}

#[test]
fn tasks_work_in_a_uv_project() {
    check_project(&kinds::UV, Peer::Codex, &[]);
}

#[test]
fn tasks_work_in_an_npm_workspace() {
    check_project(&kinds::NPM, Peer::Claude, &[]);
}

#[test]
fn tasks_work_in_a_pnpm_workspace() {
    check_project(&kinds::PNPM, Peer::Claude, &[]);
}

#[test]
fn tasks_work_in_a_cargo_project_with_a_shared_target_directory() {
    check_project(&kinds::CARGO, Peer::Gemini, &[]);
}

#[test]
fn tasks_work_in_a_go_module() {
    check_project(&kinds::GO, Peer::OpenCode, &[]);
}

#[test]
fn git_crypt_file_is_plaintext_in_checkouts_and_encrypted_in_commits() {
    let fixture = check_project(&kinds::GIT_CRYPT, Peer::Claude, &[]);
    let blobs = fixture.run_shell("git cat-file --batch-all-objects --batch");
    assert!(blobs.contains("\0GITCRYPT\0") && !blobs.contains("secret_answer="), "{blobs}");
}

#[test]
fn sandboxed_tasks_work_in_a_virtualenv() {
    check_project(&kinds::VIRTUALENV, Peer::Claude, &["--sandbox"]);
}

#[test]
fn sandboxed_tasks_work_in_a_pnpm_workspace() {
    check_project(&kinds::PNPM, Peer::Claude, &["--sandbox"]);
}
