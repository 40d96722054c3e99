//! Where users keep credentials, none of which a sandboxed program may read.

use std::path::PathBuf;

use super::UserPaths;

/// Credentials under the user's home directory.
const HOME_PATHS: &[&str] = &[
    // Keys, keyrings and shell histories.
    ".bash_history",
    ".gnupg",
    ".netrc",
    ".password-store",
    ".pki",
    ".ssh",
    ".zsh_history",
    // Clouds and databases.
    ".aws",
    ".azure",
    ".boto",
    ".databrickscfg",
    ".fly",
    ".kube",
    ".my.cnf",
    ".oci",
    ".pgpass",
    ".pulumi/credentials.json",
    ".s3cfg",
    ".terraform.d/credentials.tfrc.json",
    ".terraformrc",
    ".vault-token",
    ".wrangler",
    // Registries and forges.
    ".composer/auth.json",
    ".docker",
    ".gem/credentials",
    ".git-credentials",
    ".gradle/gradle.properties",
    ".hex/hex.config",
    ".m2/settings-security.xml",
    ".m2/settings.xml",
    ".pypirc",
    // Browsers and mail.
    ".mozilla",
    ".thunderbird",
    ".var/app",
    "snap/chromium",
    "snap/firefox",
    // Agents that are not built in.
    ".aider.conf.yml",
    ".continue",
    ".copilot",
    ".cursor",
    ".qwen",
];

/// Credentials under `XDG_CONFIG_HOME`.
const CONFIG_PATHS: &[&str] = &[
    ".wrangler",
    "BraveSoftware",
    "Code",
    "Cursor",
    "chromium",
    "composer/auth.json",
    "containers/auth.json",
    "doctl",
    "gcloud",
    "gh",
    "git/credentials",
    "github-copilot",
    "glab-cli",
    "google-chrome",
    "goose",
    "hcloud",
    "helm/registry",
    "hub",
    "microsoft-edge",
    "mozilla",
    "netlify",
    "op",
    "opera",
    "pnpm/auth.ini",
    "pypoetry/auth.toml",
    "rclone",
    "sops",
    "tea",
    "vivaldi",
];

/// Credentials under `XDG_DATA_HOME`.
const DATA_PATHS: &[&str] = &[
    "com.vercel.cli",
    "gem/credentials",
    "keyrings",
    "kwalletd",
    "python_keyring",
    "uv/credentials",
];

/// Variables that move credentials elsewhere. Each holds a list of paths, as `PATH` does.
const PATH_VARIABLES: [&str; 11] = [
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AZURE_CONFIG_DIR",
    "CLOUDSDK_CONFIG",
    "DOCKER_CONFIG",
    "GH_CONFIG_DIR",
    "GNUPGHOME",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "KUBECONFIG",
    "NETRC",
    "PGPASSFILE",
];

/// Returns the paths of the user's credentials, other than the logins of built-in agents.
pub(super) fn list_credential_paths(user: UserPaths<'_>) -> Vec<PathBuf> {
    let hugging_face_directories = user
        .get_path_variable("HF_HOME")
        .into_iter()
        .chain([user.get_cache_directory().join("huggingface")]);
    let groups = [
        (user.get_home_directory(), HOME_PATHS),
        (user.get_config_directory(), CONFIG_PATHS),
        (user.get_home_directory().join(".config"), CONFIG_PATHS),
        (user.get_data_directory(), DATA_PATHS),
        (user.get_cargo_directory(), &["credentials", "credentials.toml"]),
    ];
    let groups = groups.into_iter().chain(
        hugging_face_directories.map(|directory| (directory, &["stored_tokens", "token"][..])),
    );
    let moved = PATH_VARIABLES.iter().filter_map(|name| user.environment.get(name));
    let mut paths: Vec<_> = groups
        .flat_map(|(base, names)| names.iter().map(move |name| base.join(name)))
        .chain(moved.flat_map(std::env::split_paths))
        // A variable is often set to `/dev/null` to disable a file.
        .filter(|path| path.is_absolute() && (path.is_file() || path.is_dir()))
        .collect();
    paths.sort();
    paths.dedup();
    paths
}
