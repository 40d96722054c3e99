//! Tests of checklists as people and generators write them.

use midwatch_api::task::ops::NewTask;

use crate::plan::tests::{assert_parses_to, parse_text};

/// Asserts that each task of `text` has the `id<dependencies` in `expected`, and returns the tasks.
#[track_caller]
fn assert_graph(text: &str, expected: &str) -> Vec<NewTask> {
    let tasks = parse_text(text).unwrap().tasks;
    let format_task = |task: &NewTask| {
        format!("{}<{}", task.options.name.as_ref().unwrap(), task.after.join(","))
    };
    assert_eq!(tasks.iter().map(format_task).collect::<Vec<_>>().join(" "), expected);
    tasks
}

#[track_caller]
fn assert_warnings(text: &str, expected: &[&str]) {
    let warnings = parse_text(text).unwrap().warnings;
    let is_match = |(warning, prefix): (&String, &&str)| warning.starts_with(prefix);
    assert!(
        warnings.len() == expected.len() && warnings.iter().zip(expected).all(is_match),
        "{warnings:#?}"
    );
}

#[test]
fn check_is_read_in_any_emphasis() {
    for line in [
        "**verify:** ls *.a *.b",
        "**Verify**: ls *.a *.b",
        "**verify: ls *.a *.b**",
        "* __verify:__ `ls *.a *.b`",
        "- *verify*: ``ls *.a *.b``.",
        "`verify:` ls *.a *.b",
        "`verify: ls *.a *.b`",
        "check: ls *.a *.b",
        "**Check:** `ls *.a *.b`",
    ] {
        assert_parses_to(&format!("- [ ] a\n  {line}"), &["a|||ls *.a *.b"]);
    }
    assert_parses_to("- [ ] a\n  verify: ls *", &["a|||ls *"]);
    assert_parses_to("[[task]]\ntitle = 'a'\ncheck = 'make'", &["a|||make"]);
}

#[test]
fn wrapped_command_is_joined() {
    for command in [
        "make -k\n    && grep 'a b' c",
        "make -k &&\n  grep 'a b' c",
        "make \\\n  -k \\\n  && grep 'a b' c",
        "make\n-k && grep 'a\n  b' c",
        "`make -k && grep\n  'a b' c`",
    ] {
        let text = format!("- [ ] a\n  verify: {command}\n  It's prose.");
        assert_parses_to(&text, &["a|It's prose.||make -k && grep 'a b' c"]);
    }
    assert_graph(
        "- [ ] a\n  id: a\n- [ ] b\n  id: b\n- [ ] c\n  id: c\n  after: a,\n  b",
        "a< b< c<a,b",
    );
}

#[test]
fn doubtful_command_is_rejected_with_its_line() {
    for (command, expected) in [
        ("cargo test\n    dates", "-:3: this may continue the `verify:` above"),
        ("pytest tests/a.py\n  tests/b.py", "-:3: this may continue the `verify:` above"),
        ("make &&\n  id: a", "-:2: the command ends in an operator"),
        ("`make` must pass", "-:2: put the whole command in one pair of backticks"),
        ("|\n    make", "-:2: `verify:` has no value"),
    ] {
        let message = parse_text(&format!("- [ ] a\n  verify: {command}")).unwrap_err().message;
        assert!(message.starts_with(expected) && !message.contains('\n'), "{message}");
    }
}

#[test]
fn what_may_be_a_lost_task_or_setting_gets_a_warning() {
    assert_warnings(
        "- first\n- [ ] a (depends on the parser)\n  Check: the page loads\n  test: make\n- second\n\n\
         > - [ ] quoted\n\n- [-] dropped\n- [ ] b (verify: make)",
        &[
            "-:1: this is read as prose",
            "-:2: the dependency in this title names no `id:`",
            "-:3: `Check:` is read as prose",
            "-:4: `test:` is read as prose",
            "-:5: this is read as prose",
            "-:7: this is read as prose",
            "-:9: the item marked `[-]` is left out",
            "-:10: `verify:` in a title sets nothing",
        ],
    );
    assert_graph("- [ ] b (depends on a)\n  id: b\n- [ ] a (after lunch)\n  id: a", "a< b<a");
}

#[test]
fn prose_goes_to_the_tasks_of_its_section() {
    let text = "---\nowner: me\n---\n# Plan\nUse tabs.\n<!-- draft -->\n## Web\nNo jQuery.\n\n- [ ] a\nwrapped\n\n---\n\
                ## Server\n- [ ] b\n  - [ ] c\n\n  Of b.\n## Notes\nAdd no dependency.";
    let introduction = "This task is one item of a plan. Do only this item, and leave the plan's checkboxes as they are.\n\n\
                        # Plan\n\nUse tabs.";
    let notes = "## Notes\n\nAdd no dependency.";
    assert_parses_to(
        text,
        &[
            &format!("a|wrapped\n\n{introduction}\n\n## Web\n\nNo jQuery.\n\n{notes}||"),
            &format!("b|Of b.\n\n{introduction}\n\n## Server\n\n{notes}||"),
            &format!("c|{introduction}\n\n## Server\n\n{notes}||"),
        ],
    );
    assert_warnings(text, &[]);
    let long = format!("- [ ] a\n# Notes\n{}", "word ".repeat(4000));
    assert_warnings(&long, &["-:2: from here on, the prose is over the limit"]);
}

#[test]
fn spec_kit_plan_runs_by_phase_and_parallel_marker() {
    let text = "# Tasks: Invoices\n## Format: `[ID] [P?] Description`\n- [P] marks independent work\n\
        ## Phase 1: Setup\n- [X] T001 Add the crate\n- [ ] T002 [P] Add lints\n- [ ] **T003** [P] Add CI\n\
        ## Phase 2: Billing\n**Goal**: Send invoices\n**Priority**: P1\n\n\
        - [ ] T004 [P] [US1] Invoice in `src/a.rs`\n  - [ ] with a number\n\
        - [ ] T005 [P] [US1] Customer in src/b.rs\n\
        - [ ] T006 [P] [US1] Mail in src/c.rs (depends on T001, T004-T005)\n\
        - [ ] T007 [P] [US1] Totals in src/a.rs.\n- [x] T008 Done early\n- [ ] T007 [US1] Run the quickstart\n\
        ## Review checklist\n- [ ] Names are clear\n- [ ] Paths are exact";
    let tasks = assert_graph(
        text,
        "T002< T003< T004<T002,T003 T005<T002,T003 T006<T002,T003,T004,T005 T007<T004,T005,T006 T007-2<T007",
    );
    let description = &tasks[2].description;
    assert!(description.starts_with("- [ ] with a number\n\nThis task is"), "{description}");
    assert!(
        description.ends_with("## Phase 2: Billing\n\n**Goal**: Send invoices\n**Priority**: P1")
    );
    assert_eq!(tasks.iter().position(|task| task.allow_empty), Some(6));
    assert_warnings(text, &["-:20: the items of this section have no numbers"]);
    assert_parses_to(
        "- [ ] T001 a\n- [ ] b\n- [ ] T002 c",
        &["-:2: give this item a number like the others, or an `id:`"],
    );
    let long = &assert_graph(&format!("- [ ] T001 {}end", "word ".repeat(300)), "T001<")[0];
    assert!(long.title.ends_with('…') && long.description.contains("word end"));
}

const KIRO_PLAN: &str = "- [ ] 1. Storage\n  - [x] 1.1 Schema\n\
    - [ ] 2. Login\n  Keep sessions short.\n  verify: make login\n  - [-] 2.1 Form\n    - Verify: it renders\n\
    \x20 - [ ]* 2.2 Test the form\n  - [ ] 2.3 Cookie\n    - _Requirements: 1.1_\n\
    - [ ] 3. Checkpoint - all tests pass\n- [ ] 4. Logout\n  - _Requirements: 2.1_\n- [ ] 4.1 Test logout\n";

#[test]
fn kiro_plan_runs_in_order_without_its_groups() {
    let tasks = assert_graph(KIRO_PLAN, "2.1< 2.2<2.1 2.3<2.1 3<2.3 4<3 4.1<4");
    assert!(tasks[2].description.contains("This is part of: 2. Login\n\nKeep sessions short."));
    let checks: Vec<_> = tasks.iter().map(|task| task.rules.verify.as_deref()).collect();
    assert_eq!(checks[..4], [Some("make login"), Some("make login"), Some("make login"), None]);
    assert_eq!(tasks.iter().position(|task| task.allow_empty), Some(3));
    assert_warnings(KIRO_PLAN, &["-:7: `Verify:` is read as prose"]);
    assert_graph(
        "- [ ] 1. a\n  id: all\n- [ ] 1.1 b\n- [ ] 1.2 c\n  id: c\n- [ ] 2. d\n  after: all",
        "1.1< c<1.1 2<1.1,c",
    );
}

#[test]
fn kiro_waves_run_in_parallel() {
    let graph = r#"{"waves": [{"id": 0, "tasks": ["2.1", "2.3"]}, {"id": 1, "tasks": ["2.2", "4"]}, {"tasks": ["4.1"]}]}"#;
    let tasks = assert_graph(
        &format!("{KIRO_PLAN}## Task Dependency Graph\n```json\n{graph}\n```"),
        "2.1< 2.3< 2.2<2.1,2.3 4<2.1,2.3 3<4 4.1<3",
    );
    assert!(!tasks[0].description.contains("waves"));
}
