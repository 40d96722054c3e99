//! Tokens are assembled at run time, so that no scanner flags this file.

use midwatch_api::ops::Environment;
use midwatch_api::text::prefix_omission_note;
use midwatch_process::OutputTail;
use serde_json::json;

use crate::file::parse_secrets;
use crate::*;

/// Returns `length` letters and digits.
fn create_body(length: usize) -> String {
    "Mock0123456789abcdefghijKLMNOP".chars().cycle().take(length).collect()
}

fn create_private_key() -> String {
    let (title, line) = (["RSA PRIVATE", "KEY"].join(" "), create_body(64));
    format!("-----BEGIN {title}-----\n{line}\n{line}\nbW9jaw==\n-----END {title}-----")
}

fn create_web_token() -> String {
    format!("eyJ{0}.eyJ{0}.{0}", create_body(20))
}

fn create_redactor(variables: &[(&str, &str)]) -> Redactor {
    let variables = variables.iter().map(|&(name, value)| (name.to_owned(), value.to_owned()));
    Redactor::new(&list_environment_secrets(&Environment(variables.collect())))
}

#[test]
fn variable_is_redacted_by_its_name() {
    for name in [
        "API_KEY",
        "AWS_SECRET_ACCESS_KEY",
        "GITHUB_PAT",
        "SECRET_KEY_BASE",
        "PGPASSWORD",
        "DB_PASS",
        "MYSQL_PWD",
        "npm_config__authToken",
        "API_TOKEN_2",
        "VAULT_SECRET_ID",
        "CACHE_PASSWORD",
    ] {
        for value in ["mock-pw-01", "/mock0123/abc", "correct horse battery", "мок-пароль-1"]
        {
            let redacted =
                create_redactor(&[(name, value)]).redact(&format!("a{value}b")).into_owned();
            assert_eq!(redacted, format!("a[${name}]b"));
            assert!(is_sensitive_variable(name, value));
        }
    }
}

#[test]
fn ordinary_variable_is_neither_redacted_nor_sensitive() {
    for (name, value) in [
        ("EDITOR", "a-long-editor-name"),
        ("PWD", "/home/user/gone"),
        ("PATH", "/usr/local/bin:/usr/bin"),
        ("SSH_KEY", env!("CARGO_MANIFEST_DIR")),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/gone/account.json"),
        ("SSH_AUTH_SOCK", "/tmp/ssh-mock/agent"),
        ("GIT_CONFIG_KEY_0", "core.hooksPath"),
        ("GIT_AUTHOR_NAME", "Firstname Lastname"),
        ("GIT_COMMIT", "0123456789abcdef0123456789abcdef01234567"),
        ("STRIPE_PUBLISHABLE_KEY", "mock0123456789"),
        ("MAX_THINKING_TOKENS", "32000"),
        ("SKIP_AUTH", "true"),
        ("AUTH_URL", "https://login.example.com/oauth"),
        ("DATABASE_URL", "postgres://postgres:postgres@localhost/app"),
        ("REMOTE", "ssh://git@example.com/repository"),
        ("RUSTFLAGS", "-C target-cpu=native"),
    ] {
        assert_eq!(create_redactor(&[(name, value)]).redact(value), value);
        assert!(!is_sensitive_variable(name, value), "{name}");
    }
}

#[test]
fn short_password_and_random_value_are_sensitive_but_not_searched_for() {
    for (name, value) in
        [("DB_PASSWORD", "postgres"), ("DB_PASSWORD", "a1"), ("LICENSE", &create_body(24))]
    {
        assert!(!create_redactor(&[(name, value)]).contains_secret(value));
        assert!(is_sensitive_variable(name, value));
    }
}

#[test]
fn credentials_inside_a_value_are_redacted() {
    for (value, text, expected) in [
        ("db://app:hunter2@db/app", "db://app:hunter2@db/app", "db://[$V]@db/app"),
        ("db://a:b@db/app", "a:b db://a:b@db/app", "a:b db://[$V]/app"),
        ("db://app:mock%40pw1@db", "mock%40pw1 mock@pw1", "[$V] [$V]"),
        ("a://x/ b://:mock-pw-01@cache", "mock-pw-01", "[$V]"),
        ("https://mock0123456789abcdef@host/1", "mock0123456789abcdef", "[$V]"),
        ("https://host/?a=1&api_key=mock-pw-01", "a=1 mock-pw-01", "a=1 [$V]"),
        ("Server=db;Password=mock-pw-01;", "db mock-pw-01", "db [$V]"),
        ("Authorization: Bearer mock0123456789abcdef", "mock0123456789abcdef", "[$V]"),
    ] {
        assert_eq!(create_redactor(&[("V", value)]).redact(text), expected);
        assert!(is_sensitive_variable("V", value), "{value}");
    }
}

#[test]
fn escaped_and_overlapping_values_are_redacted() {
    let redactor = create_redactor(&[("A_KEY", "mock\"pw/01"), ("B_KEY", "pw/01-mock")]);
    assert_eq!(redactor.redact(r#"mock\"pw/01 mock%22pw%2F01"#), "[$A_KEY] [$A_KEY]");
    assert_eq!(redactor.redact("mock\"pw/01-mock."), "[$A_KEY].");
}

#[test]
fn token_is_redacted_by_its_shape() {
    let (redactor, body) = (Redactor::new([]), create_body(64));
    let token_shapes = shape::SHAPES.iter().take_while(|shape| shape.label != "AWS key");
    let prefixed = token_shapes.flat_map(|shape| {
        shape.prefixes.iter().map(|prefix| (format!("{prefix}{body}"), shape.label))
    });
    for (token, label) in prefixed.chain([
        (format!("AKIA{}", body[..16].to_uppercase()), "AWS key"),
        (create_web_token(), "JSON Web Token"),
        (create_private_key(), "private key"),
    ]) {
        for preceding in ["", "a=", r"a\n", "a%3D", "\x1b[1;31m"] {
            let text = format!("{preceding}{token}, b");
            assert_eq!(redactor.redact(&text), format!("{preceding}[{label}], b"));
        }
    }
    assert_eq!(
        redactor.redact("db://app:mock-pw-01@db.invalid/"),
        "db://[credentials]@db.invalid/"
    );
}

#[test]
fn text_that_resembles_a_token_is_kept() {
    for text in [
        format!("task-{}", create_body(32)),
        format!("starts_with(\"-----BEGIN {} KEY-----\") {{ parse() }}", "PRIVATE"),
        format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----", create_body(64)),
        format!("base64,eyJ{}", create_body(64)),
        "sk-fading-circle-animation npm_config_registry_setting_with_a_long_name ASIA".into(),
        "db://user:password@db db://app:${DB_PASSWORD}@db https://host:8080/a@b".into(),
    ] {
        assert_eq!(Redactor::new([]).redact(&text), text);
    }
}

#[test]
fn example_is_told_from_a_known_value() {
    let is_example =
        |redactor: &Redactor, text: &str| redactor.find_secrets(text.as_bytes())[0].is_example;
    let filler = format!("ghp_{}", "x".repeat(36));
    for text in [&filler, &format!("AKIA{}EXAMPLE", "A".repeat(9)), "db://a:mock-pw-01@localhost:1"]
    {
        assert!(is_example(&Redactor::new([]), text), "{text}");
    }
    assert!(!is_example(&Redactor::new([]), "db://a:mock-pw-01@db.invalid"));
    assert!(!is_example(&create_redactor(&[("A_KEY", &filler)]), &filler));
}

#[test]
fn secrets_are_read_from_each_file_format() {
    let (value, random) = ("mock-pw-01", create_body(24));
    for (file_name, content, secret) in [
        (".env", format!("A=1\r\nexport API_KEY={value} # old\r\n"), value),
        (".env", format!("# API_KEY=\"{value}\" # old"), value),
        (".env", format!("DATABASE_URL='db://app:{value}@db'"), value),
        (".env", format!("MAILER={random}"), &random),
        (".npmrc", format!("//registry.example.com/:_authToken={value}"), value),
        (".netrc", format!("machine host login user password {value}"), value),
        (".git-credentials", format!("https://user:{value}@host"), value),
        ("db.yml", format!("production:\n  password: {value}\n"), value),
        ("local.py", format!("SECRET_KEY = '{value}'"), value),
        ("a.toml", format!("[a]\npassword = \"{value}\""), value),
        ("a.json", json!({ "a": [{ "clientSecret": value }] }).to_string(), value),
        ("master.key", format!("{value}\n"), value),
        ("id_rsa", create_private_key(), &create_body(64)),
    ] {
        let redactor = Redactor::new(&parse_secrets(file_name, &content));
        let found = redactor.find_secrets(secret.as_bytes());
        assert_eq!(found.first().map(|found| found.range.len()), Some(secret.len()), "{content}");
    }
    let settings =
        "PORT=3000\nNAME=my-application\nAPI_KEY=${OTHER_KEY}\ntoken = read_token(path);\n\"";
    assert_eq!(parse_secrets(".env", settings), []);
}

#[test]
fn dotenv_templates_are_skipped() {
    let directory = tempfile::tempdir().unwrap();
    for name in [".env.local", ".env.example", "other"] {
        std::fs::write(directory.path().join(name), format!("A_KEY=mock-pw-01{name}")).unwrap();
    }
    let secrets = read_file_secrets(list_dotenv_files(directory.path()));
    assert_eq!(secrets, [Secret::new("$A_KEY", "mock-pw-01.env.local")]);
}

#[test]
fn remainder_of_a_truncated_secret_is_omitted() {
    let redactor = create_redactor(&[("A_KEY", "correct horse battery")]);
    for (tail, omitted, expected) in [
        ("ect horse battery!", 18, "!"),
        ("ab rest", 1, "ab rest"),
        ("0123456789 rest", 11, " rest"),
        ("=correct horse battery", 2, "[$A_KEY]"),
    ] {
        let output = redactor.redact_output(&OutputTail { bytes: tail.into(), omitted: 1 });
        assert_eq!(output, prefix_omission_note(omitted, expected));
    }
}

#[test]
fn record_keeps_its_paths_and_tags() {
    let (redactor, value) = (create_redactor(&[("A_KEY", "check_failed")]), "check_failed");
    let create = |text: &str| json!({ "folder": value, "runs": [{ "error": { "code": value, "message": text } }] });
    let (json, expected) = (create(value).to_string(), create("[$A_KEY]").to_string());
    assert_eq!(redactor.redact_json(&json, Fields::Text), expected);
    assert!(!redactor.redact_json(&json, Fields::All).contains(value));
    let error = midwatch_api::Code::CheckFailed.with_message(value);
    let redacted = redactor.redact_record(&error).unwrap().unwrap();
    assert_eq!((redacted.code, &*redacted.message), (error.code, "[$A_KEY]"));
}

#[test]
fn stream_is_redacted_like_its_whole_text_wherever_it_is_split() {
    let redactor = create_redactor(&[("A_KEY", "мок \"pw\" 01")]);
    let (token, key, web_token) =
        (format!("ghp_{}", create_body(36)), create_private_key(), create_web_token());
    let parts = [
        &token,
        &key,
        &web_token,
        "мок \"pw\" 01",
        "db://a:mock-pw-01@db/",
        "мок",
        "é",
        "gh",
        "word",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let text = (0..6).map(|_| parts[random.usize(..parts.len())]).collect::<Vec<_>>().join(" ");
        let (mut stream, mut output, mut rest) = (StreamRedactor::default(), String::new(), &*text);
        while !rest.is_empty() {
            let (chunk, after) = rest.split_at(rest.ceil_char_boundary(random.usize(1..40)));
            stream.append(chunk.as_bytes());
            let release = if after.is_empty() { Release::All } else { Release::Settled };
            output += str::from_utf8(&stream.release(&redactor, release)).unwrap();
            rest = after;
        }
        assert_eq!(output, redactor.redact(&text));
        let json = json!([text]).to_string();
        assert_eq!(redactor.redact_json(&json, Fields::All), json!([output]).to_string());
    }
}

#[test]
fn paused_stream_releases_only_a_harmless_start_and_still_redacts_the_rest() {
    let redactor = create_redactor(&[("A_KEY", "mock-pw-01")]);
    for (first, second, expected) in
        [("a mo", "ck-pw-01!", ["a mo", "[$A_KEY]!"]), ("a mock-pw", "-01!", ["a ", "[$A_KEY]!"])]
    {
        let mut stream = StreamRedactor::default();
        let released = [first, second].map(|chunk| {
            stream.append(chunk.as_bytes());
            String::from_utf8(stream.release(&redactor, Release::Harmless)).unwrap()
        });
        assert_eq!(released, expected);
    }
}

#[test]
fn stream_buffers_a_bounded_amount_of_any_input() {
    let redactor = create_redactor(&[("A_KEY", "a1a1a1a1a1")]);
    for unit in ["a1", "sk-ant-", "-eyJ", "://", "-----BEGIN PRIVATE"] {
        let mut stream = StreamRedactor::default();
        for _ in 0..5 {
            stream.append(unit.repeat(8192 / unit.len()).as_bytes());
            stream.release(&redactor, Release::Settled);
            assert!(stream.count_pending_bytes() <= MAX_SECRET_BYTES, "{unit}");
        }
    }
}
