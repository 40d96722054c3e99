//! The accesses that a sandbox has denied.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::{Endpoint, PathRules};

/// What programs print for `EACCES` and `EROFS`, in lower case.
const ERROR_TEXTS: [&str; 3] = ["permission denied", "eacces", "read-only file system"];

/// An access that the sandbox denied.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Denial {
    /// A connection to a host or a local port that is not allowed.
    Connect(Endpoint),
    /// A read of a hidden path.
    Read(PathBuf),
    /// A write outside the writable paths.
    Write(PathBuf),
}

impl Denial {
    /// Returns whether `output` names the denied host, local port or path.
    pub fn is_mentioned_in(&self, output: &str) -> bool {
        match self {
            Self::Connect(endpoint) => match endpoint.get_loopback_address() {
                Some(address) => output.contains(&address.port().to_string()),
                None => output.contains(endpoint.host()),
            },
            Self::Read(path) | Self::Write(path) => output.contains(&*path.to_string_lossy()),
        }
    }

    /// Describes the access, and the setting that would allow it.
    pub fn format_with_setting(&self) -> String {
        format!("{self} (to allow it: {})", self.format_setting())
    }

    /// Returns the setting of the config that would allow the access.
    pub fn format_setting(&self) -> String {
        let assignment = match self {
            Self::Connect(endpoint) => match endpoint.get_loopback_address() {
                Some(address) => format!("ports = [{}]", address.port()),
                None => format!("hosts = [\"{}\"]", endpoint.to_short_pattern()),
            },
            Self::Read(path) => format!("read = [\"{}\"]", path.display()),
            Self::Write(path) => {
                // A rule needs a path that exists.
                let existing = path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(path);
                format!("write = [\"{}\"]", existing.display())
            }
        };
        format!("[sandbox] {assignment}")
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connect(endpoint) => write!(f, "connect to {endpoint}"),
            Self::Read(path) => write!(f, "read {}", path.display()),
            Self::Write(path) => write!(f, "write {}", path.display()),
        }
    }
}

/// Returns the accesses that `rules` deny, among the absolute paths in the error messages of
/// `output`. The kernel reports a denial only to the process, so this is the only evidence of one.
pub(crate) fn find_path_denials(rules: &PathRules, output: &str) -> Vec<Denial> {
    let is_error = |line: &&str| {
        let line = line.to_ascii_lowercase();
        ERROR_TEXTS.iter().any(|text| line.contains(text))
    };
    // Some agents report a command's output as a JSON string.
    let lines = output.lines().flat_map(|line| line.split(r"\n"));
    lines.filter(is_error).filter_map(|line| classify_path(rules, find_last_path(line)?)).collect()
}

/// Returns the last absolute path in `line`. An earlier one is usually the program's own.
fn find_last_path(line: &str) -> Option<&Path> {
    let is_delimiter =
        |character: char| character.is_whitespace() || "\"'`‘’:,()\\".contains(character);
    let mut words = line.split(is_delimiter).rev();
    let path = words.find(|word| word.starts_with('/') && !word.starts_with("//"))?;
    (!line.starts_with(&format!("{path}:")) || line.matches(':').count() == 1)
        .then(|| Path::new(path))
}

fn classify_path(rules: &PathRules, path: &Path) -> Option<Denial> {
    let is_under = |roots: &[PathBuf]| roots.iter().any(|root| path.starts_with(root));
    if is_under(&rules.writable) && !is_under(&rules.read_only) {
        None
    } else if is_under(&rules.denied) && !is_under(&rules.readable) && path.exists() {
        Some(Denial::Read(path.to_owned()))
    } else {
        Some(Denial::Write(path.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn error_message_names_the_denied_path() {
        let rules = PathRules {
            denied: vec!["/etc".into()],
            writable: vec!["/work".into()],
            ..PathRules::default()
        };
        for (output, expected) in [
            ("cat: /etc/passwd: Permission denied", "read /etc/passwd"),
            ("/bin/sh: 1: cannot create /opt/a: Permission denied", "write /opt/a"),
            ("touch: cannot touch '/opt/a': Read-only file system", "write /opt/a"),
            ("Error: EACCES: permission denied, mkdir '/opt/a'", "write /opt/a"),
            (r#"{"output":"/opt/a: Permission denied\n/opt/b\n"}"#, "write /opt/a"),
            ("/bin/sh: 1: ./test.sh: Permission denied", ""),
            ("sh: /work/test.sh: Permission denied", ""),
            ("permission denied by https://a.test/b", ""),
            ("cat: /etc/missing: No such file or directory", ""),
        ] {
            let denials = find_path_denials(&rules, output);
            assert_eq!(denials.iter().map(Denial::to_string).collect::<String>(), expected);
        }
    }
}
