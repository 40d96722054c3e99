//! Tests of path redirection in shell commands.

use std::process::Command;

use crate::fixture::Fixture;

fn redirect_command(fixture: &Fixture, command: &str) -> String {
    fixture.checkout.redirect_command(&fixture.expand_text(command), &fixture.environment)
}

/// The shell is the oracle: however a path is spelled, it must expand to the same path in the root.
#[test]
fn every_spelling_expands_to_the_root() {
    const SPELLINGS: [&str; 10] = [
        "'@/home/my app'/a",
        "\"@/home/my app/a\"",
        r"@/home/my\ app/a",
        "@/home/'my app/a'",
        "~/'my app'/a",
        "\"$HOME/my app/a\"",
        "\"${HOME}\"/my' 'app/a",
        "@/link/a",
        "\"$(printf %s @/link/a)\"",
        "\"$(printf %s \"@/link\")/a\"",
    ];
    const ROOT_FRAGMENTS: [&str; 10] = ["a", " ", "'", "\"", "$x", "`", "\\", "*", ";", "é"];
    for seed in 0..20 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let name: String =
            (0..rng.usize(..6)).map(|_| rng.choice(ROOT_FRAGMENTS).unwrap()).collect();
        let fixture = Fixture::with_layout("home/my app", &format!("root{name}"));
        fixture.create_symlink("link", "@/home/my app");
        let mut spellings = SPELLINGS;
        rng.shuffle(&mut spellings);
        let command =
            redirect_command(&fixture, &format!("printf '%s\\n' {}", spellings.join(" ")));
        let output = Command::new("/bin/sh").args(["-c", &command]).output().unwrap();
        let expected = format!("{}/a\n", fixture.checkout.root.display()).repeat(SPELLINGS.len());
        assert_eq!(String::from_utf8_lossy(&output.stdout), expected, "seed {seed}: {command}");
    }
}

#[test]
fn other_text_is_unchanged() {
    let fixture = Fixture::with_layout("home/app", "root");
    for command in ["echo '$HOME/app' \"~/app\" $HOMES/app ~/apple", "echo $(pwd)@/home/app 'open"]
    {
        assert_eq!(redirect_command(&fixture, command), fixture.expand_text(command));
    }
    let expected = fixture.expand_text("cd @/root && ls @/root/*.py");
    assert_eq!(redirect_command(&fixture, "cd ~/app && ls ~/app/*.py"), expected);
}

#[test]
fn arbitrary_text_does_not_panic() {
    const FRAGMENTS: [&str; 14] =
        ["/", "//", "..", "~", "$HOME", "@/home", "'", "\"", "\\", "$(", ")", " ", "é", "\0"];
    let fixture = Fixture::with_layout("home", "root");
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let command: String =
            (0..rng.usize(..12)).map(|_| rng.choice(FRAGMENTS).unwrap()).collect();
        redirect_command(&fixture, &command);
    }
}
