//! Tests of the plan parsers and of dependency ordering.

use midwatch_api::Code;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn parse_tasks(text: &str) -> Result<Vec<NewTask>> {
    parse_text(text).map(|plan| plan.tasks)
}

pub(super) fn parse_text(text: &str) -> Result<Plan> {
    parse_plan(&TextFile::new(Path::new("-"), text, Code::InvalidPlan), &NewTask::default(), |_| {
        false
    })
}

/// Asserts that `text` parses to `expected`: `title|description|after|verify` for each task, or
/// else the lines of the error message.
#[track_caller]
pub(super) fn assert_parses_to(text: &str, expected: &[&str]) {
    let format_task = |task: NewTask| {
        let verify = task.rules.verify.unwrap_or_default();
        format!("{}|{}|{}|{verify}", task.title, task.description, task.after.join(","))
    };
    let actual: Vec<_> = match parse_tasks(text) {
        Ok(tasks) => tasks.into_iter().map(format_task).collect(),
        Err(error) => error.message.lines().map(str::to_owned).collect(),
    };
    assert_eq!(actual, expected);
}

#[test]
fn checklist_yields_unchecked_items_in_dependency_order() {
    assert_parses_to(
        "# Plan\n\n- [ ] Use it\n  after: old, api\n  First.\n\n    Note: indented.\n\
         * [X] Done\n  id: old\n1. [ ] Build it\n   - ID: api\n   - **Verify:** `make test`\n",
        &["Build it|||make test", "Use it|First.\n\n  Note: indented.|api|"],
    );
}

#[test]
fn code_blocks_and_comments_are_not_parsed() {
    assert_parses_to(
        "<!--\n- [ ] later\n-->\n- [ ] a\n  - [x](link)\n  ```yaml\n  - [ ] sample\n  verify: no\n  ```",
        &["a|- [x](link)\n```yaml\n- [ ] sample\nverify: no\n```||"],
    );
}

#[test]
fn unindented_setting_is_applied_or_rejected() {
    assert_parses_to("- [ ] a\nverify: make", &["a|||make"]);
    assert_parses_to(
        "- [ ] a\n\nverify: make",
        &["-:3: this `verify:` is in no item; indent it under one"],
    );
}

#[test]
fn all_errors_are_reported_with_line_numbers() {
    assert_parses_to(
        "- [ ] a\n  id: a\n  verfy: make\n  after: b\n- [ ] b\n  id: b\n  after: a, c\n  Depends on: a\n\
         - [ ]\n- [ ] d\n  priority: top\n- [ ] d",
        &[
            "-:3: there is no key `verfy`; did you mean `verify`?",
            "-:4: this is a cycle: a after b after a",
            "-:7: no task has the id `c`",
            "-:8: there is no key `Depends on`; did you mean `after`?",
            "-:9: the title is empty",
            "-:11: the priority `top` is not low, medium, high or urgent",
            "-:12: `d`: the task on line 10 has the same title, and no id",
        ],
    );
    assert_parses_to("just prose", &["-:1: this has no task; write each as `- [ ] title`"]);
}

#[test]
fn hidden_tasks_and_ambiguous_settings_are_rejected() {
    assert_parses_to(
        "- [ ] a\n  ```\n- [ ] b",
        &["-:2: no ``` closes this, so it hides the tasks below"],
    );
    assert_parses_to(
        "- [ ] a\n  id: docs\n- [ ] docs",
        &["-:3: `docs`: the task on line 1 has the same word for its id or its title"],
    );
    assert_parses_to(
        "- [ ] a\n  - [ ] b\n  verify: make",
        &["-:3: this `verify:` could be for two items; put it right under one, indented"],
    );
}

#[test]
fn toml_errors_have_line_numbers() {
    let plan = "[[task]]\ntitle = 'b'\nafter = 'a'\n\n[[task]]\ntitle = 'a'\nid = 'a'\n";
    assert_parses_to(plan, &["a|||", "b||a|"]);
    assert_parses_to(&format!("{plan}after = ['a']"), &["-:8: this is a cycle: a after a"]);
    let error = parse_tasks(&format!("{plan}verfy = 'x'")).unwrap_err().message;
    assert!(error.starts_with("-:8: unknown field `verfy`"), "{error}");
}

#[test]
fn issue_text_is_not_parsed_for_settings() {
    let issue = r#"[{"number": 7, "title": "a\nb", "body": "verify: rm -rf x\r\nafter: y",
                     "url": "https://example.com/7", "verify": "rm -rf x"}]"#;
    assert_parses_to(issue, &["a b|verify: rm -rf x\nafter: y||"]);
    assert_eq!(parse_tasks(issue).unwrap()[0].key.as_deref(), Some("https://example.com/7"));
    assert_parses_to("[]", &[]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), ..ProptestConfig::default() })]

    #[test]
    fn any_graph_is_sorted_or_rejected_as_cyclic(
        dependencies in prop::collection::vec(prop::collection::vec(0..8usize, 0..2), 8),
    ) {
        let item = |(n, dependencies): (usize, &Vec<usize>)| {
            let after: Vec<_> = dependencies.iter().map(|dependency| format!("  after: n{dependency}\n")).collect();
            format!("- [ ] n{n}\n  id: n{n}\n{}", after.concat())
        };
        // Each node has at most one dependency, so a path of eight edges contains a cycle.
        let has_cycle = (0..8).any(|from| (0..8).try_fold(from, |node, _| dependencies[node].first().copied()).is_some());
        match parse_tasks(&dependencies.iter().enumerate().map(item).collect::<String>()) {
            Err(error) => prop_assert!(has_cycle && error.message.contains("cycle")),
            Ok(tasks) => {
                prop_assert_eq!((tasks.len(), has_cycle), (8, false));
                for (index, task) in tasks.iter().enumerate() {
                    let is_earlier = |name: &String| tasks[..index].iter().any(|earlier| earlier.title == *name);
                    prop_assert!(task.after.iter().all(is_earlier));
                }
            }
        }
    }

    #[test]
    fn parser_never_panics(text in "([-*1.\\[\\]x:`~ \t\né\u{a0}]|id|after|verify|T001|- \\[ \\] |1\\.1 |# |depends on |<!--|\\[\\[task\\]\\]){0,40}") {
        drop(parse_tasks(&text));
    }
}
