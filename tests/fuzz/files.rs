//! Fuzzes user-written files. Each must parse identically with a BOM and CRLF, and errors must name
//! a line that exists.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use midwatch_api::heartbeat::{HeartbeatSettings, Severity};
use midwatch_api::ops::Environment;
use midwatch_api::task::ops::NewTask;
use midwatch_api::{Code, Result};
use midwatch_config::{AgentCatalog, Config, ConfigEditor, FrontMatter, Home, TextFile};
use midwatch_fuzz::Fuzzer;
use midwatch_heartbeat::{Content, Source};
use midwatch_scripted::Script;
use midwatch_workflow::{Schema, Workflow};

const TOML: &str =
    "[¦]¦[[¦]]¦{¦}¦ = ¦.¦,¦#¦\"\"\"¦'''¦nan¦true¦1979-05-27¦\\u0000¦[[task]]\n¦after";
const YAML: &str =
    "---\n¦...\n¦: ¦- ¦? ¦&a ¦*a¦<<: ¦!!binary ¦|\n¦>-\n¦[¦]¦{¦}¦,¦ #¦~¦  ¦<!--¦-->¦`";

const AGENT: &str = "---\nname: helper\ndescription: Use it. Example: this\nprovider: scripted\n\
    permissions: approve-reads\ntools: [Read, Grep]\n---\nReview.\n\n---\nBriefly.\n";
const POLICY: &str = "---\nversion: 1\nenabled: yes\nsummary: Watch: all\npreferences:\n  \
    min_interval: 45m\n  active_hours:\n    - {timezone: Europe/Oslo, start: 9:00, end: 5pm}\n  \
    quiet_windows: {timezone: UTC, start: '22:00', end: '6:00'}\ncontext: {include: [a]}\n---\n\
    # Checks\n<!-- off -->\n- [ ] Look at `main`.\ncron: daily\n";
const CONFIG: &str = "default_agent = 'mine' # usual\nallow = ['git diff *']\n\
    limits = { turn = '2h', attempts = 2 }\nbudget.cost_per_day = 2.5\n[[hooks]]\non = 'turn.ended'\n\
    run = 'true'\n[heartbeat]\nmax_wakes_per_day = '9'\n[providers.mine]\ncommand = ['agent']\n\
    [backends.docker]\nimage = 'a'\n[workspaces.'/work']\nallow = ['ls']\ncoordinator.ttl = '1h'\n";

/// Asserts the properties common to all file parsers for `read`, and returns whether it accepted
/// `text`.
fn check_parser(text: &str, read: impl Fn(&str) -> Result<String>) -> bool {
    let plain = TextFile::new("".as_ref(), text, Code::Invalid).text;
    let result = read(text);
    assert_eq!(read(&format!("\u{feff}{}", plain.replace('\n', "\r\n"))), result);
    let message = result.as_ref().err().map_or_default(|error| &*error.message);
    if let Some(line) = message.split(':').nth(1).and_then(|line| line.parse().ok()) {
        assert!((1..=plain.split('\n').count()).contains(&line), "{message}");
    }
    result.is_ok()
}

/// Like [`check_parser`], for a loader that takes the path of a directory containing the file
/// `name`.
fn fuzz_loader(fuzzer: &Fuzzer<'_>, name: &str, load: impl Fn(&Path) -> Result<String>) {
    let directory = tempfile::tempdir_in("/tmp").unwrap();
    let path = directory.path().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fuzzer.fuzz_text(|text| {
        check_parser(text, |text| {
            // Remove the file first, because overwriting it triggers a slow flush to disk.
            let _ = fs::remove_file(&path);
            fs::write(&path, text).unwrap();
            load(directory.path())
        })
    });
}

#[test]
fn fuzzed_front_matter_keeps_the_files_line_numbers() {
    Fuzzer::new(&[AGENT, POLICY], YAML).fuzz_text(|text| {
        let Ok(FrontMatter { yaml, body, body_line }) = FrontMatter::split(text, "summary") else {
            return false;
        };
        let preceding_lines = text.strip_suffix(body).unwrap().split_inclusive('\n').count();
        assert_eq!(body_line, preceding_lines as u64 + 1);
        assert_eq!(yaml.matches('\n').count(), preceding_lines.saturating_sub(1));
        true
    });
}

#[test]
fn fuzzed_agent_files_load_or_fail_with_a_valid_line_number() {
    fuzz_loader(&Fuzzer::new(&[AGENT], YAML).cases(500), "agents/a.md", |directory| {
        let (home, environment) = (&Home::open(directory)?, &Environment::default());
        let catalog =
            AgentCatalog { home, config: &Config::default(), workspace: directory, environment };
        catalog.find_agent("a").map(|agent| format!("{agent:?}"))
    });
}

#[test]
fn fuzzed_wake_policies_are_invalid_only_with_an_error_diagnostic() {
    let source = Source::for_file("HEARTBEAT.md".as_ref());
    let resolve = |text: &str| {
        let content = Content::from_reader(text.as_bytes());
        midwatch_heartbeat::resolve(&source, &content, HeartbeatSettings::default())
    };
    Fuzzer::new(&[POLICY], YAML).cases(300).fuzz_text(|text| {
        let policy = resolve(text);
        let lines = 1..=text.matches(['\n', '\r']).count() as u64 + 1;
        let mut reported_lines = policy.diagnostics.iter().filter_map(|diagnostic| diagnostic.line);
        assert!(reported_lines.all(|line| lines.contains(&line)));
        assert_eq!(
            policy.valid,
            policy.diagnostics.iter().all(|diagnostic| diagnostic.severity != Severity::Error)
        );
        assert!(policy.preferences.min_interval >= policy.config.min_interval);
        check_parser(text, |text| {
            let policy = resolve(text);
            Ok(format!("{:?}", (policy.preferences, policy.projection, policy.diagnostics)))
        });
        policy.valid
    });
}

#[test]
fn fuzzed_configs_parse_or_fail_with_a_valid_line_number() {
    Fuzzer::new(&[CONFIG], TOML).cases(500).fuzz_text(|text| {
        check_parser(text, |text| {
            let file = TextFile::new("config.toml".as_ref(), text, Code::InvalidConfig);
            file.parse_toml::<Config>().map(|config| format!("{config:?}"))
        })
    });
}

#[test]
fn fuzzed_configs_keep_existing_allow_rules_when_one_is_saved() {
    let directory = tempfile::tempdir_in("/tmp").unwrap();
    let (home, workspace) = (Home::open(directory.path()).unwrap(), Path::new("/work"));
    let seeds = [
        "allow = ['a']\n[workspaces.'/work']\nallow = ['b'] # why\n",
        "workspaces = { '/other' = { verify = 'true' } }\n",
        "workspaces.'/work/'.coordinator.enabled = true\n",
    ];
    Fuzzer::new(&seeds, TOML).cases(200).fuzz_bytes(|bytes| {
        let _ = fs::remove_file(home.config_path());
        fs::write(home.config_path(), bytes).unwrap();
        let Ok(before) = Config::load(&home) else { return false };
        let mut editor = ConfigEditor::open(&home).unwrap();
        editor.add_allowed_command(workspace, "new \"*\"").and_then(|()| editor.save()).unwrap();
        let expected =
            [before.list_allowed_commands("", workspace), vec!["new \"*\"".into()]].concat();
        assert_eq!(Config::load(&home).unwrap().list_allowed_commands("", workspace), expected);
        true
    });
}

fn fuzz_plan_parser(seed: &str, words: &str) {
    Fuzzer::new(&[seed], words).cases(500).fuzz_text(|text| {
        check_parser(text, |text| {
            let file = TextFile::new("-".as_ref(), text, Code::InvalidPlan);
            let tasks =
                midwatch_tasks::plan::parse_plan(&file, &NewTask::default(), |_| false)?.tasks;
            let mut earlier = HashSet::new();
            for task in &tasks {
                assert!(task.after.iter().all(|name| earlier.contains(name)));
                assert!(task.options.name.iter().all(|name| earlier.insert(name)));
                midwatch_tasks::validate_task_text(&task.title, &task.description).unwrap();
            }
            Ok(format!("{tasks:?}"))
        })
    });
}

#[test]
fn fuzzed_markdown_plans_are_in_dependency_order() {
    let seed = "# Plan\n- [ ] Show\n  after: a, `b`\n  **verify:** `make`\n\n  ```\n  id: no\n  ```\n\
        1. [x] Old\n   id: b\n\t* [ ] Parse\n\t  id: a\n\t  priority: high\n<!--\n- [ ] Not\n-->\n";
    fuzz_plan_parser(seed, "- [ ] ¦[x]¦id: a\n¦after: a\n¦```¦~~~¦<!--¦-->¦**¦:¦  ¦a¦b");
}

#[test]
fn fuzzed_toml_plans_are_in_dependency_order() {
    let seed = "[[task]]\ntitle = 'Show'\nid = 'b'\nafter = ['a']\n\n[[task]]\nid = 'a'\n\
        title = 'Parse'\npriority = 'high'\ndescription = '''\nDates.\n'''\n";
    fuzz_plan_parser(seed, TOML);
}

#[test]
fn fuzzed_issue_lists_parse_as_valid_plans() {
    let seed = r#"[{"number": 1, "title": "A\tb", "body": "c\r\nd", "url": "https://example.com/1"},
        {"number": 2, "title": "E", "body": null, "url": "https://example.com/2"}]"#;
    fuzz_plan_parser(seed, crate::JSON);
}

#[test]
fn fuzzed_agent_scripts_load_or_fail_with_a_valid_line_number() {
    let seed = "reload = 'fails'\n[[reply]]\nwhen = 'go'\ntimes = 1\nsteps = [{ say = 'a' }, \
        { sleep = '1s' },\n{ mcp = { tool = 't', with = { a = [1] } } }, { exit = 1 }]\n";
    fuzz_loader(&Fuzzer::new(&[seed], TOML).cases(300), "script.toml", |directory| {
        Script::load(&directory.join("script.toml")).map(|script| format!("{script:?}"))
    });
}

#[test]
fn fuzzed_workflow_manifests_load_or_fail_with_a_valid_line_number() {
    let native = "run = ['sh', 'main.sh']\nsources = ['*.sh']\nprogram_timeout = '30s'\n";
    let skill =
        "{\"version\": 1, \"yield_version\": \"0.5.1\",\n\"language\": \"go\", \"run\": [\"go\"]}";
    for (name, seed, words) in [("workflow.toml", native, TOML), ("skill.json", skill, crate::JSON)]
    {
        fuzz_loader(&Fuzzer::new(&[seed], words).cases(300), name, |directory| {
            Workflow::load(directory).map(|workflow| format!("{workflow:?}"))
        });
    }
}

#[test]
fn fuzzed_schemas_compile_or_fail_with_a_single_line_error() {
    let seed = r##"{"type":"object","required":["a"],"properties":{"a":{"$ref":"#/$defs/n"},
        "b":{"pattern":"^x+$"}},"$defs":{"n":{"anyOf":[{"multipleOf":2},{"items":{"$ref":"#"}}]}}}"##;
    let value = r#"{"a": [{"a": 4}], "b": "y"}"#.parse().unwrap();
    let words = "allOf¦not¦enum¦id¦dynamicRef¦schema¦#¦/¦~¦%¦file:///¦(¦0.5¦null¦maxLength";
    Fuzzer::new(&[seed], words).cases(500).fuzz_text(|text| {
        let Ok(schema) = text.parse() else { return false };
        let compiled = Schema::compile(&schema);
        let validation =
            compiled.as_ref().map_err(Clone::clone).and_then(|schema| schema.validate(&value));
        assert!(validation.err().is_none_or(|cause| !cause.is_empty() && !cause.contains('\n')));
        compiled.is_ok()
    });
}
